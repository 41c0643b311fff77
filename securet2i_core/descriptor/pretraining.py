"""Contrastive training of the copy descriptor."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import PretrainConfig
from securet2i_core.data.discovery import list_images
from securet2i_core.data.image_io import hash_pixels, map_images
from securet2i_core.descriptor.checkpoint import DESCRIPTOR_FILE, DescriptorCheckpoint
from securet2i_core.descriptor.loss import compute_contrastive_loss
from securet2i_core.descriptor.mining import NeighborSampler
from securet2i_core.descriptor.network import CopyDescriptor
from securet2i_core.descriptor.projection import fit_projection
from securet2i_core.descriptor.views import (
    Alterations,
    add_readout_error,
    sample_views,
    synthesize_images,
)
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng, seed_initialization
from securet2i_core.training.executor import Job
from securet2i_core.training.job_spec import JobSpec, StoredTensors
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_lr_schedule,
    run_training,
)
from securet2i_core.training.muon import create_convnet_optimizers
from securet2i_core.utils.device import get_device
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import read_bytes, resolve_path

SOURCE_SIZE = (224, 224)
MAX_IMAGE_COUNT = 30_000
"""Each worker holds all the images twice, at 150 kB each."""
MAX_BACKGROUND_IMAGES = 4000
MIN_PROJECTION_IMAGES = 1000
DECORRELATION_WEIGHT = 100.0
VIEW_SIDES = ((32, 40, 48, 64, 64), (48, 56, 64, 64), (32, 40, 48, 56, 64, 64, 80, 96, 128))
"""For each view of an update, the choices of the thumbnail's short side."""
VIEW_STRENGTHS = (0.35, 0.9, 0.8)
ASPECT_RATIOS = (1, 1, 1, 1.25, 1.5)


def create_pretraining_job(
    sources: Sequence[str], config: PretrainConfig, work_directory: UPath
) -> Job:
    """Store the images where workers can read them, and return the job that trains on them."""
    paths, minimum = list_images(sources), 4 * config.workers
    if not minimum <= len(paths) <= MAX_IMAGE_COUNT:
        raise UserError(f"--images: expected {minimum} to {MAX_IMAGE_COUNT:,}; got {len(paths):,}")
    network = _create_initial_network(config)
    resized = map_images(paths, lambda image: image.resize(SOURCE_SIZE, Image.Resampling.LANCZOS))
    # Duplicates would be negatives of each other.
    distinct = {hash_pixels(pixels): pixels for pixels in resized}
    images = {"images": torch.from_numpy(np.stack(list(distinct.values())))}
    settings = PretrainConfig(**config.model_dump(exclude={"gpu", "checkpoint_seconds", "initial"}))
    spec = Pretraining(
        StoredTensors.write(work_directory, images),
        StoredTensors.write(work_directory, network.state_dict()),
        settings.replace(width=network.width),
    )
    return spec.create_job(work_directory)


def _create_initial_network(config: PretrainConfig) -> CopyDescriptor:
    if config.initial:
        file = resolve_path(config.initial)
        return DescriptorCheckpoint.from_bytes(read_bytes(file), str(file)).network
    with seed_initialization(config.seed):
        return CopyDescriptor(config.width)


@dataclass(frozen=True)
class Pretraining(JobSpec):
    name = "descriptor"
    images: StoredTensors
    initial_weights: StoredTensors
    config: PretrainConfig

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        config = self.config
        images = self.images.load()["images"].to(get_device())
        network = CopyDescriptor(config.width)
        network.load_state_dict(self.initial_weights.load())
        network.to(get_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]

        side = min(SOURCE_SIZE[0], round(256 * config.view_scale))
        sampler = NeighborSampler(network, images, config.batch, side, config.seed)

        def get_batch(update: int) -> Batch:
            indices = sampler.sample_indices(update)
            return {"index": indices, "update": torch.full_like(indices, update)}

        def compute_loss(batch: Batch) -> Tensor:
            seed = (config.seed, int(batch["update"][0]), int(batch["index"][0]))
            synthesized = to_float(sampler.images[batch["index"]])
            inputs = _sample_stem_outputs(network, synthesized, config.view_scale, seed)
            descriptors = torch.stack([network.describe_stem(stream, 2) for stream in inputs])
            with torch.autocast(descriptors.device.type, enabled=False):
                return compute_contrastive_loss(descriptors, DECORRELATION_WEIGHT)

        spec = TrainSpec(
            "descriptor",
            network,
            compute_loss,
            get_batch,
            create_convnet_optimizers(network, config.learning_rate),
            config.updates,
            create_lr_schedule(config.updates, 0.7),
            checkpoint_alignment=sampler.round_length,
        )
        loss_history = run_training(spec, callback)
        sample = images[:MAX_BACKGROUND_IMAGES]
        if len(sample) >= MIN_PROJECTION_IMAGES:
            fit_projection(network.value, _compute_pooled_features(network, sample, config.seed))
        background = _describe_background(network, sample)
        DescriptorCheckpoint(network, background).save(output_directory / DESCRIPTOR_FILE)
        return loss_history


@torch.no_grad()
def _compute_pooled_features(network: CopyDescriptor, images: Tensor, seed: int) -> Tensor:
    """Return the last layer's (views, N, 128) inputs, at the sizes that an encoder sees."""
    pooled = []
    for index, pixels in enumerate(images.split(16)):
        # Fitted to the background's own images, the layer would understate false matches.
        with torch.device(images.device):
            rng = BatchRng(len(pixels), "projection", seed, index)
            synthesized = synthesize_images(rng, to_float(pixels), SOURCE_SIZE)
        streams = _sample_stem_outputs(network, synthesized, 1, (seed, index))
        features = [network.compute_features(stream, 2) for stream in streams]
        pooled.append(torch.stack(list(map(network.pool_features, features))))
    return torch.cat(pooled, 1)


def _sample_stem_outputs(
    network: CopyDescriptor, images: Tensor, view_scale: float, seed: tuple[int, ...]
) -> list[Tensor]:
    """Return the stem's output for each view, with the errors that an encoder adds to it.

    Only `seed[:2]` selects the sizes, so that the workers of an update take equally long."""
    sizes = _sample_view_sizes(random.Random(repr(seed[:2])), view_scale)
    outputs = []
    with torch.device(images.device):
        rng = BatchRng(len(images), "views", *seed)
        for size, strength in zip(sizes, VIEW_STRENGTHS, strict=True):
            views = sample_views(rng, images, size, Alterations.from_strength(strength))
            views = add_readout_error(rng, views).contiguous(memory_format=torch.channels_last)
            stream = network.stem(views)
            rounding_error = rng.uniform(0, 0.1) * rng.normal(network.width, 1, 1)
            outputs.append(stream + rounding_error.to(stream.dtype))
    return outputs


def _sample_view_sizes(generator: random.Random, scale: float) -> list[tuple[int, int]]:
    """Return each view's (height, width). The last may be stretched against the others."""
    shared_ratio, is_tall = generator.choice(ASPECT_RATIOS), generator.random() < 0.4
    ratios = (shared_ratio, shared_ratio, generator.choice((shared_ratio, 1)))
    sizes = []
    for sides, ratio in zip(VIEW_SIDES, ratios, strict=True):
        side = scale * generator.choice(sides)
        short_side, long_side = (2 * round(length / 2) for length in (side, side * ratio))
        sizes.append((long_side, short_side) if is_tall else (short_side, long_side))
    return sizes


@torch.no_grad()
def _describe_background(network: CopyDescriptor, images: Tensor) -> Tensor:
    """Return the descriptors of each image as it is, and of one mildly altered copy."""
    descriptors = []
    with torch.device(images.device):
        for index, pixels in enumerate(images.split(50)):
            rng = BatchRng(len(pixels), "background", index)
            for size, strength in (((64, 88), 0.0), ((48, 48), 0.4)):
                alterations = Alterations.from_strength(strength)
                descriptors.append(network(sample_views(rng, to_float(pixels), size, alterations)))
    return torch.cat(descriptors)
