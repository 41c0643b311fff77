"""What a run knows about each photograph, so that an update need not compute it again."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from securet2i_core.networks.weights import load_tensors, save_tensors
from securet2i_core.ops.image_metrics import (
    ImageMetrics,
    LatentMetrics,
    compute_image_metrics,
    compute_psnr,
)
from securet2i_core.recipes.latent.measurement import Measurement

MIN_RECONSTRUCTION_DB = 15.0


@dataclass(frozen=True)
class Evidence:
    """Descriptors have 128 as their last dimension."""

    fingerprint: Tensor
    exact: Tensor | None = None
    """Descriptors of the unaltered photograph at several sizes, the first at `resolution`."""
    copies: Tensor | None = None
    """For a forbidden one, descriptors of altered copies."""
    encoded: Tensor | None = None
    """The descriptor inside the protected encoder."""
    latent_values: Tensor | None = None
    """The fields of `LatentMetrics`, once the photograph has been encoded."""
    images: Tensor | None = None
    """As `Measurement.images`."""

    @property
    def metrics(self) -> LatentMetrics | None:
        return None if self.latent_values is None else LatentMetrics(*self.latent_values.tolist())

    def with_measurement(self, measurement: Measurement) -> Evidence:
        values = torch.tensor([measurement.metrics.detail_left, measurement.metrics.snr_db])
        return replace(
            self, encoded=measurement.descriptor, latent_values=values, images=measurement.images
        )

    def compute_pixel_metrics(self) -> ImageMetrics | None:
        """Return the metrics of the decoded images, if there are any and the decoder shows them."""
        if self.images is None:
            return None
        source, stock, protected = self.images.split(1)
        # The output of an untrained decoder says nothing about a latent.
        is_reconstruction = compute_psnr(stock, source) >= MIN_RECONSTRUCTION_DB
        return compute_image_metrics(source, stock, protected) if is_reconstruction else None


def save_evidence(evidence: dict[str, Evidence], file: Path) -> None:
    """Write the evidence for each photograph's hash."""
    tensors = {
        f"{digest}/{name}": tensor
        for digest, item in evidence.items()
        for name, tensor in vars(item).items()
        if tensor is not None
    }
    save_tensors(tensors, file)


def load_evidence(file: Path) -> dict[str, Evidence]:
    """Read what `save_evidence` wrote."""
    fields: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_tensors(file).items():
        digest, name = key.split("/")
        fields[digest][name] = tensor
    return {digest: Evidence(**values) for digest, values in fields.items()}
