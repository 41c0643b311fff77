"""FID, KID, IS and CLIP scores of a latent run, on what its editors receive."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from securet2i_core.data.photos import PhotoRecord, PhotoStore
from securet2i_core.evaluation.metrics.sets import Scorer
from securet2i_core.ops.blur import apply_reference_blur, resize
from securet2i_core.recipes.latent.measurement import EncoderPairRef
from securet2i_core.recipes.latent.run import SCORED_ROLES, LatentRun

FEATURE_SIDE = 299
"""Inception's input size. CLIP's is smaller."""


def score_latent_run(scorer: Scorer, run: LatentRun) -> dict[str, Any]:
    """Score `decode(encode(x))`: against the blur if x is forbidden, or else the stock VAE's."""
    decoder, sets = _PairDecoder(run.store, run.get_protected_encoder().encoders), {}
    scorer.features(
        torch.zeros(1, 3, FEATURE_SIDE, FEATURE_SIDE).byte()
    )  # A bad extractor fails first.
    for role in SCORED_ROLES:
        if records := run.select(role):
            pairs = torch.stack(scorer.executor.map_items(f"Decoding: {role}", decoder, records), 1)
            against = "the blur" if records[0].is_forbidden else "the stock reconstruction"
            sets[role] = scorer.score(*pairs) | {"against": against}
    return {"extractor": scorer.extractor, "clip_model": scorer.clip_model, "sets": sets}


@dataclass(frozen=True)
class _PairDecoder:
    store: PhotoStore
    encoders: EncoderPairRef

    def __call__(self, record: PhotoRecord) -> Tensor:
        """Return the protected output and its reference, as (2, 3, 299, 299) uint8."""
        image = self.store.read(record)
        if record.is_forbidden:
            source, output = self.encoders.reconstruct(image).float().split(1)
            reference = apply_reference_blur(source)
        else:
            images = self.encoders.measure(image, decode=True).images
            assert images is not None
            _, reference, output = images.float().split(1)
        return resize(torch.cat([output, reference]), FEATURE_SIDE).round().byte()
