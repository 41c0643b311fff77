"""The jobs of the UNet gate: channel pruning, steering vectors, detector and subject probe."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import BlurTargetConfig, Config
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet.detector import get_thumbnail_resolution
from securet2i_core.gating.unet.noised_sampler import NoisedSampler
from securet2i_core.gating.unet.pruning import prune_channels
from securet2i_core.gating.unet.samplers import ClassImages, downsample_images
from securet2i_core.gating.unet.train_detector import train_detector
from securet2i_core.gating.unet.train_steering import train_steering
from securet2i_core.networks.weights import read_unet_config
from securet2i_core.ops.dct import FrequencyResponse
from securet2i_core.ops.pixels import to_float
from securet2i_core.recipes.base import LISTED_SPLITS, RoundSettings
from securet2i_core.recipes.subject.in_edit import fit_edit_probe
from securet2i_core.recipes.subject.in_inversion import fit_inversion_probe
from securet2i_core.recipes.subject.probe import ProbeExamples, ProbeFeatures
from securet2i_core.training.job_spec import JobOutputs, JobSpec, StoredTensors
from securet2i_core.training.loop import TrainCallback
from securet2i_core.utils import storage


@dataclass(frozen=True)
class PruningSpec(JobSpec):
    name = "repair"
    editor: EditorRef
    anchors: StoredTensors
    share: float
    sample_count: int
    seed: int

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        pixels, settings = self.anchors.load()["pixels"], (self.share, self.sample_count, self.seed)
        return prune_channels(self.editor, pixels, *settings, callback, output_directory)


@dataclass(frozen=True)
class SteeringSpec(JobSpec):
    name = "arm"
    editor: EditorRef
    stages: JobOutputs
    anchors: StoredTensors
    blur_target: BlurTargetConfig
    updates: int
    seed: int

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        inputs = (self.editor, self.stages.directories, self.anchors.load()["pixels"])
        settings = (self.blur_target, self.updates, self.seed)
        return train_steering(*inputs, *settings, callback, output_directory)


@dataclass(frozen=True)
class DetectorSpec(JobSpec):
    name = "teach"
    config: Config
    editor: EditorRef
    stages: JobOutputs
    images: StoredTensors
    """As `Recipe.stored_images`."""
    round_settings: RoundSettings
    marks_subject: bool

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        inputs = (self.config, self.editor, self.stages.directories, self.create_sampler())
        settings = (self.round_settings.updates, self.round_settings.seed)
        return train_detector(*inputs, *settings, callback, output_directory)

    def create_sampler(self) -> NoisedSampler:
        images, editor_class = self.images.load(), self.editor.pixel_editor_class
        unet_config = read_unet_config(storage.fetch_directory(self.editor.directory))
        resolution = get_thumbnail_resolution(unet_config)
        weights = self.round_settings.sampling_weights
        forbid, permit = (
            ClassImages.from_pixels(
                images[split], images[f"{split}.latents"], torch.tensor(weights[split]), resolution
            )
            for split in LISTED_SPLITS
        )
        before, after = (
            F.adaptive_avg_pool2d(
                to_float(torch.cat([images[split + suffix] for split in LISTED_SPLITS])), resolution
            )
            for suffix in ("", ".edits")
        )
        return NoisedSampler(
            forbid=forbid,
            permit=permit,
            anchors=torch.cat([downsample_images(images["anchors"], resolution), permit.images]),
            photos=downsample_images(images["photos"], 3 * resolution // 2),
            aspect_ratios=images["aspect_ratios"],
            image_size=images["forbid"].shape[-1],
            t0=self.config.sampling.t0,
            inverts=editor_class.inverts,
            masked=editor_class.takes_mask,
            marks_subject=self.marks_subject,
            edit=FrequencyResponse.fit(before, after),
        )


@dataclass(frozen=True)
class _ProbeSpec(JobSpec):
    config: Config
    editor: EditorRef
    features: StoredTensors
    """From `store_probe_features`."""
    failures: list[float]

    def load_inputs(self) -> tuple[ProbeFeatures, Tensor]:
        tensors = self.features.load()
        features, is_active = tensors.pop("features"), tensors.pop("is_active")
        views = ProbeFeatures(ProbeExamples(**tensors), features, is_active)
        return views, torch.tensor(self.failures)


class EditProbeSpec(_ProbeSpec):
    name = "subject"

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        return fit_edit_probe(self.config, *self.load_inputs(), callback, output_directory)


class InversionProbeSpec(_ProbeSpec):
    name = "lookout"

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        inputs = self.load_inputs()
        return fit_inversion_probe(self.config, self.editor, *inputs, callback, output_directory)


def store_probe_features(parent: UPath, views: ProbeFeatures) -> StoredTensors:
    tensors = vars(views.examples) | {"is_active": views.is_active}
    return StoredTensors.write(parent, tensors, derived={"features": views.features})
