"""Seeded random number generation that does not depend on global state."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from securet2i_core.ops.schedule import NoiseSampler


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator, which initializes new modules, and restore it on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def create_generator(*labels: object) -> torch.Generator:
    """Return a CPU generator whose seed is a hash of `repr(labels)`."""
    digest = hashlib.sha256(repr(labels).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def create_image_generators(pixels: Tensor, seed: int, purpose: str) -> list[torch.Generator]:
    """Return one generator for each image, seeded by its pixels and not by its batch index."""
    return [create_generator(purpose, seed, image.cpu().numpy().tobytes()) for image in pixels]


def create_noise_sampler(
    pixels: Tensor, seed: int, purpose: str, device: torch.device, shape: tuple[int, ...] = ()
) -> NoiseSampler:
    """Return a sampler of Gaussian noise (B, *shape) that uses one generator for each image.

    `shape` defaults to that of one image in `pixels` (B, C, H, W)."""
    generators, shape = create_image_generators(pixels, seed, purpose), shape or pixels.shape[1:]
    return lambda: torch.stack([torch.randn(shape, generator=g) for g in generators]).to(device)


class BatchRng:
    """A seeded generator of one random value for each batch row, on the default device."""

    def __init__(self, batch_size: int, *seed: object) -> None:
        self.batch_size, self.generator = batch_size, torch.Generator(torch.get_default_device())
        self.generator.manual_seed(create_generator(*seed).initial_seed())

    def uniform(self, low: float, high: float | Tensor) -> Tensor:
        """Sample (B, 1, 1, 1) values in [low, high)."""
        return torch.rand(self.batch_size, 1, 1, 1, generator=self.generator) * (high - low) + low

    def bernoulli(self, probability: float | Tensor) -> Tensor:
        """Sample (B, 1, 1, 1) booleans."""
        return self.uniform(0, 1) < probability

    def integers(self, low: int, high: int) -> Tensor:
        """Sample (B,) integers in [low, high)."""
        return torch.randint(low, high, (self.batch_size,), generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        """Sample (B, *shape) standard normal values."""
        return torch.randn(self.batch_size, *shape, generator=self.generator)

    def multinomial(self, weights: Tensor) -> Tensor:
        """Sample (B,) indices into `weights` (N,), with replacement."""
        return torch.multinomial(
            weights, self.batch_size, replacement=True, generator=self.generator
        )

    def subset(self, mask: Tensor) -> tuple[Tensor, BatchRng]:
        """Return the indices where `mask` is true, and a `BatchRng` for them that shares state."""
        indices, subset_rng = mask.flatten().nonzero().flatten(), copy.copy(self)
        subset_rng.batch_size = len(indices)
        return indices, subset_rng

    def random_where(
        self, probability: float | Tensor, first: Tensor, otherwise: Tensor | float
    ) -> Tensor:
        """Select each row from `first` with `probability`, and from `otherwise` if not."""
        return torch.where(self.bernoulli(probability), first, otherwise)


def shuffle_items[T](items: Sequence[T], seed: int) -> list[T]:
    """Return `items` in the random order that `seed` determines."""
    order = torch.randperm(len(items), generator=create_generator("shuffle", seed))
    return [items[index] for index in order.tolist()]
