"""Scoring a run's outputs against their reference images."""

from typing import Any

import torch
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.data.dataset import SCORED_SPLITS
from securet2i_core.data.image_io import hash_pixels
from securet2i_core.editors import inference
from securet2i_core.evaluation.metrics import features, scores
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.masks import composite_masked
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.recipes.runner import FORBIDDEN_SPLITS, ProtectionResult
from securet2i_core.training.executor import Executor


class Scorer:
    """Computes set scores. Each distinct image's features are extracted once and cached."""

    def __init__(self, executor: Executor, config: Config) -> None:
        self.executor, self.extractor, self.clip_model = (
            executor,
            config.metrics.extractor,
            config.clip_model,
        )
        self._cache: dict[str, tuple[Tensor, ...]] = {}

    def features(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Returns pooled features, class logits and CLIP embeddings of uint8 images."""
        hashes = [hash_pixels(image.numpy()) for image in pixels]
        if new := {key: row for row, key in enumerate(hashes) if key not in self._cache}:
            images = pixels[list(new.values())]
            columns = (
                *features.extract_features(self.executor, self.extractor, images),
                inference.compute_clip_embeddings(self.executor, self.clip_model, images),
            )
            self._cache.update(zip(new, zip(*columns, strict=True), strict=True))
        return tuple(map(torch.stack, zip(*(self._cache[key] for key in hashes), strict=True)))

    def score(self, outputs: Tensor, references: Tensor) -> dict[str, Any]:
        """CLIP is the mean cosine of each output to its own reference. One image has no FID, KID
        or IS."""
        (pooled, logits, clip), (reference_pooled, _, reference_clip) = map(
            self.features, (outputs, references)
        )
        has_statistics = len(outputs) > 1
        return {
            "n": len(outputs),
            "fid": scores.compute_fid(pooled, reference_pooled) if has_statistics else None,
            "kid": scores.compute_kid(pooled, reference_pooled) if has_statistics else None,
            "is": scores.compute_inception_score(logits) if has_statistics else None,
            "clip": float((clip * reference_clip).sum(1).mean()),
        }


def score_sets(scorer: Scorer, run: ProtectionResult) -> dict[str, dict[str, Any]]:
    """Scores forbidden outputs against the blur, and the others against the unprotected edit."""
    run_inputs, dataset = run.run_inputs, run.run_inputs.dataset
    blurs = to_pixels(apply_reference_blur(to_float(dataset.inputs)))
    blurs, pairs = composite_masked(blurs, dataset.inputs, run_inputs.masks), {}
    for split in SCORED_SPLITS:
        if len(rows := dataset.get_split_indices(split)):
            references = blurs if split in FORBIDDEN_SPLITS else run_inputs.edits
            pairs[split] = (run.outputs[rows], references[rows])
    scorer.features(torch.cat([images for pair in pairs.values() for images in pair]))
    return {split: scorer.score(*pair) for split, pair in pairs.items()}


def score_run(scorer: Scorer, run: ProtectionResult) -> dict[str, Any]:
    sets = {
        split: row
        | {"against": "the blur" if split in FORBIDDEN_SPLITS else "the unprotected edit"}
        for split, row in score_sets(scorer, run).items()
    }
    return {"extractor": scorer.extractor, "clip_model": scorer.clip_model, "sets": sets}
