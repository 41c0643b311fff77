"""The base of the pixel-space editors: DDIM inversion and sampling with one UNet."""

import copy
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from diffusers import UNet2DModel
from torch import Tensor, nn
from upath import UPath

from securet2i_core.config.schema import Config, SamplingConfig, merge_dicts
from securet2i_core.editors.base import Editor, EditorMetadata, quantize_outputs
from securet2i_core.editors.protocols import Auditable, RequestHandler, Variants
from securet2i_core.editors.request import EditRequest
from securet2i_core.networks import unet_forward, weights
from securet2i_core.networks.backbone import predict_noise, save_scheduler_config
from securet2i_core.networks.ddpm_checkpoint import load_state_dict
from securet2i_core.networks.kernels.fast_layers import use_cpu_kernels
from securet2i_core.networks.kernels.folded_layers import fold_layers
from securet2i_core.networks.kernels.winograd import use_winograd
from securet2i_core.ops import schedule
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import create_noise_sampler, seed_initialization
from securet2i_core.ops.schedule import NoiseSampler, Timestep
from securet2i_core.utils.device import (
    get_compute_dtype,
    get_device,
    get_memory_format,
    is_gpu_active,
    keep_freed_memory,
)
from securet2i_core.utils.errors import UserError

ADDON_FILE = "addon.safetensors"


class Estimate(NamedTuple):
    """The result of one denoising step, each (batch, 3, size, size)."""

    clean: Tensor
    """The predicted x0."""
    direction: Tensor
    """The predicted noise, from which the next sample is built."""


class PixelEditor(Editor, RequestHandler, Auditable):
    """A subclass defines its encoding, its denoising step and its trainable parameters."""

    defaults: ClassVar[dict[str, Any]] = {}
    """Config values that differ for this editor."""
    inverts: ClassVar[bool] = True
    """Whether images are encoded by DDIM inversion, and not by adding random noise."""

    def __init__(self, metadata: EditorMetadata, unet: UNet2DModel, backbone: UNet2DModel) -> None:
        super().__init__()
        self.metadata, self.unet, self.backbone = metadata, unet, backbone
        self.addon: nn.Module | None = None
        """A module that reads and shifts the UNet's bottleneck."""

    @classmethod
    def apply_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the config `values` with this editor's defaults filled in."""
        return merge_dicts(cls.defaults, values)

    @classmethod
    def create_metadata(cls, config: Config) -> EditorMetadata:
        for key in ("source", "target"):
            if not (getattr(config, key) or "").strip():
                raise UserError(
                    f"`{key}` is missing: the {config.editor} editor learns one fixed edit"
                )
        values = config.model_dump(include={"editor", "source", "target", "sampling"})
        return EditorMetadata.model_validate(values)

    @classmethod
    def get_backbone_directory(cls, directory: UPath) -> UPath:
        """Returns where a model directory stores the pretrained UNet."""
        return directory / "backbone"

    @classmethod
    def from_unet(cls, metadata: EditorMetadata, backbone: UNet2DModel) -> Self:
        """Returns an editor that has not learned its edit yet."""
        with seed_initialization(0):
            return cls(metadata, copy.deepcopy(backbone), backbone)

    @classmethod
    def load(cls, metadata: EditorMetadata, directory: Path) -> Self:
        unet, backbone = (weights.load_unet(directory / name) for name in ("unet", "backbone"))
        editor = cls(metadata, unet, backbone)
        if editor.addon is not None:
            state = weights.load_tensors(file := directory / ADDON_FILE)
            weights.require_finite(state, file)
            load_state_dict(editor.addon, state, f"{file}: missing or damaged weights")
        return editor.freeze_on_device()

    def save(self, directory: Path) -> None:
        weights.save_unet(self.unet, directory / "unet")
        if self.backbone is not self.unet:
            weights.save_unet(self.backbone, directory / "backbone")
        if self.addon is not None:
            weights.save_tensors(self.addon.state_dict(), directory / ADDON_FILE)
        save_scheduler_config(directory / "scheduler")
        self.metadata.write(directory)

    @property
    def protected_module(self) -> UNet2DModel:
        return self.unet

    @property
    def size(self) -> int:
        return int(self.unet.config.sample_size)

    @property
    def sampling(self) -> SamplingConfig:
        return self.metadata.sampling

    def mark_protected(self) -> None:
        self.metadata = self.metadata.replace(protected=True)

    def freeze_on_device(self) -> Self:
        """Disables gradients and moves the editor to the current device."""
        self.eval().requires_grad_(False)
        if not is_gpu_active():
            keep_freed_memory()
            use_cpu_kernels(self)
        return self.to(get_device(), memory_format=get_memory_format())  # type: ignore[call-overload]

    def for_inference(self) -> Self:
        use_winograd(self)  # First, since its upsamplers are faster than the folded ones.
        fold_layers(self)
        return self.to(dtype=get_compute_dtype())

    def encode(self, x: Tensor, noise: NoiseSampler) -> Tensor:
        """Returns the sample at `t0` for images `x`, (batch, 3, size, size) in [-1, 1]."""
        if not self.inverts:
            return schedule.add_noise(x, self.sampling.t0, noise())
        *_, (_, latent) = self.iterate_inversion(x)
        return latent

    def iterate_inversion(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields each timestep after 0 of a DDIM inversion with the backbone, and its sample."""
        timesteps = schedule.get_timesteps(self.sampling.t0, self.sampling.inversion_steps)
        for t, s in pairwise(timesteps):
            noise = predict_noise(self.backbone, x, t)
            x = schedule.add_noise(schedule.predict_x0(x, t, noise), s, noise)
            yield s, x

    def compute_bottlenecks(self, h: Tensor, time: Tensor, t: Timestep) -> Tensor:
        """Returns the versions of the bottleneck `h` to decode, concatenated along the batch.

        The first gives `Estimate.clean`, and the last `Estimate.direction`."""
        return h

    def run_lowest_blocks(self, h: Tensor, time: Tensor, t: Timestep) -> Tensor:
        """Runs the lowest-resolution blocks on features `h` with the time embedding `time`."""
        h, skips = unet_forward.run_lowest_down_blocks(self.unet, h, time)
        h = self.compute_bottlenecks(h, time, t)
        return unet_forward.run_lowest_up_block(self.unet, h, skips, time)

    def estimate(self, x_t: Tensor, t: Timestep) -> Estimate:
        """Runs one denoising step on `x_t`, (batch, 3, size, size)."""
        if self.sampling.strength == 0:
            noise = predict_noise(self.backbone, x_t, t)
            return Estimate(schedule.predict_x0(x_t, t, noise), noise)
        time = unet_forward.embed_time(self.unet, t, len(x_t))
        h, skips = unet_forward.run_encoder(self.unet, x_t, time)
        h = self.run_lowest_blocks(h, time, t)
        noises = unet_forward.run_decoder(self.unet, h, skips, time).unflatten(0, (-1, len(x_t)))
        if self.sampling.strength < 1:
            noises = predict_noise(self.backbone, x_t, t).lerp(noises, self.sampling.strength)
        return Estimate(schedule.predict_x0(x_t, t, noises[0]), noises[-1])

    def get_edit_timesteps(self) -> list[int]:
        """Returns descending timesteps without 0, whose step would change about one gray level."""
        return [t for t in schedule.get_timesteps(self.sampling.t0, self.sampling.steps) if t][::-1]

    def iterate_denoising(
        self, x_t: Tensor, timesteps: list[int], noise: NoiseSampler | None = None
    ) -> Iterator[Tensor]:
        """Yields the predicted x0 at each descending timestep. Without `noise`, eta is 0."""
        for t, s in pairwise([*timesteps, None]):
            assert t is not None
            estimate = self.estimate(x_t, t)
            yield estimate.clean
            if s is not None and noise is None:
                x_t = schedule.add_noise(estimate.clean, s, estimate.direction)
            elif s is not None and noise is not None:
                eta = 1 if t < self.sampling.t_boost else self.sampling.eta
                x_t = schedule.ddim_step(*estimate, t, s, eta, noise)

    @torch.no_grad()
    def compute_latents(self, pixels: Tensor, seed: int) -> Tensor:
        noise = create_noise_sampler(pixels, seed, "encode", get_device())
        return self.encode(to_float(pixels.to(get_device())), noise)

    @torch.no_grad()
    def edit(self, pixels: Tensor, request: EditRequest) -> Tensor:
        if self.inverts and request.latents is not None:
            latents = request.latents.to(get_device())
        else:
            latents = self.compute_latents(pixels, request.seed)
        noise = create_noise_sampler(pixels, request.seed, "sample", get_device())
        *_, clean = self.iterate_denoising(latents, self.get_edit_timesteps(), noise)
        return quantize_outputs(clean)

    def get_trainable_module(self) -> nn.Module:
        return self.unet

    def get_training_timesteps(self) -> list[int]:
        return schedule.get_timesteps(self.sampling.t0, self.sampling.train_steps)[::-1]

    def with_training_steps(self) -> Self:
        """Returns an editor that shares these weights and samples with `train_steps` steps."""
        return self.with_metadata(
            self.metadata.replace(sampling={"steps": self.sampling.train_steps})
        )

    @torch.no_grad()
    def compute_trajectories(self, latents: Tensor) -> Tensor:
        """Returns the predicted x0 at each training timestep: (batch, steps, 3, size, size)."""
        estimates = self.with_training_steps().iterate_denoising(
            latents.to(get_device()), self.get_training_timesteps()
        )
        return torch.stack(list(estimates), 1)

    def compute_l1_targets(self, pixels: Tensor, latents: Tensor) -> Tensor:
        """Returns what the L1 loss of editor training compares each training step with:
        (batch, steps or 1, 3, size, size)."""
        return to_float(pixels)[:, None]

    def get_l1_scale(self, text_similarity: float) -> float:
        """Returns the factor of that loss, given the CLIP cosine of `source` and `target`."""
        return 1

    @classmethod
    def is_stochastic(cls, sampling: SamplingConfig) -> bool:
        return not cls.inverts or sampling.eta > 0 or sampling.t_boost > 0

    @classmethod
    def get_setting_variants(cls, sampling: SamplingConfig) -> Variants:
        # `edit` refuses another t0, but a program that loads the UNet itself may use one.
        t0_values = (max(50, round(0.7 * sampling.t0)), min(999, round(1.4 * sampling.t0)))
        return super().get_setting_variants(sampling) | {f"t0 {t}": {"t0": t} for t in t0_values}

    @classmethod
    def get_encoder_variants(cls) -> dict[str, Callable[[Any, Tensor], Tensor]]:
        return {"inversion with the protected model": _invert_with_unet} if cls.inverts else {}


def _invert_with_unet(editor: PixelEditor, pixels: Tensor) -> Tensor:
    inverter = type(editor)(editor.metadata, editor.unet, backbone=editor.unet)
    return inverter.compute_latents(pixels, seed=0)
