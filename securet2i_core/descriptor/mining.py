"""Training batches of images that the descriptor confuses.

A threshold is set by the closest pair in 100,000, which a uniformly sampled batch seldom holds."""

import math

import torch
from torch import Tensor

from securet2i_core.descriptor.network import CopyDescriptor
from securet2i_core.descriptor.views import Alterations, sample_views, synthesize_images
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.ops.rng import BatchRng, create_generator

NEIGHBORHOOD_SIZE = 4
COSINE_NOISE = 0.04
"""The standard deviation that is added to cosines before ranking, to vary the neighbors."""
EPOCHS_PER_ROUND = 3
CHUNK_SIZE = 100


class NeighborSampler:
    """Each round synthesizes new images from the `sources`, and describes them with `network`."""

    def __init__(
        self, network: CopyDescriptor, sources: Tensor, batch_size: int, side: int, seed: int
    ) -> None:
        self.network, self.sources, self.side, self.seed = network, sources, side, seed
        batch_size = min(batch_size, len(sources))
        self.anchor_count = batch_size // NEIGHBORHOOD_SIZE
        self.round_length = math.ceil(EPOCHS_PER_ROUND * len(sources) / batch_size)
        """Updates in a round. A run that resumes must do so at the start of one."""
        self.images = self.descriptors = torch.empty(0)

    def sample_indices(self, update: int) -> Tensor:
        """Return distinct indices into `images`. Call it for each update of a round, in order."""
        if update % self.round_length == 0:
            self._start_round(update // self.round_length)
        generator = create_generator("pretrain", self.seed, update)
        anchors = torch.randperm(len(self.images), generator=generator)[: self.anchor_count]
        cosines = self.descriptors[anchors] @ self.descriptors.T
        cosines += COSINE_NOISE * torch.randn(cosines.shape, generator=generator)
        neighborhoods = []
        for row in cosines:
            neighborhoods.append(row.topk(NEIGHBORHOOD_SIZE).indices)
            cosines[:, neighborhoods[-1]] = -math.inf
        # Workers take every nth row, which keeps neighborhoods whole if n divides their count.
        return torch.stack(neighborhoods, 1).flatten()

    @torch.no_grad()
    def _start_round(self, round_index: int) -> None:
        images, descriptors = [], []
        with torch.device(self.sources.device):
            for index, pixels in enumerate(self.sources.split(CHUNK_SIZE)):
                rng = BatchRng(len(pixels), "round", self.seed, round_index, index)
                synthesized = synthesize_images(rng, to_float(pixels), (self.side, self.side))
                size = (self.side // 4,) * 2
                views = sample_views(rng, synthesized, size, Alterations.from_strength(0))
                images.append(to_pixels(synthesized).to(pixels.device))
                descriptors.append(
                    self.network(views.contiguous(memory_format=torch.channels_last), 2)
                )
        self.images, self.descriptors = torch.cat(images), torch.cat(descriptors).cpu()
