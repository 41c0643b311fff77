"""InstructPix2Pix (Brooks et al., 2023) with a protected UNet, as formats 2 and 3 store it.

It edits and can be audited, but not trained: latent editors are protected through their VAE."""

import threading
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
from torch import Tensor, nn

from securet2i_core.config.schema import SamplingConfig
from securet2i_core.editors.base import Editor, EditorMetadata, quantize_outputs
from securet2i_core.editors.protocols import (
    Auditable,
    RequestHandler,
    SettingRanges,
    Variants,
    widen_range,
)
from securet2i_core.editors.request import EditRequest
from securet2i_core.networks import weights
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import create_image_generators
from securet2i_core.utils.device import get_device

GUIDANCE_RANGES = {"guidance": (1.0, 10.0), "image_guidance": (1.0, 2.0)}

_pipeline_lock = threading.Lock()
"""A pipeline keeps the state of a call in itself, its scheduler and its tokenizer."""


class InstructPix2Pix(Editor, RequestHandler, Auditable):
    takes_prompt = True
    calls_per_step = 3

    def __init__(self, metadata: EditorMetadata, pipeline: Any) -> None:
        super().__init__()
        self.metadata, self.pipeline = metadata, pipeline
        self.unchecked_pipeline = type(pipeline)(
            **pipeline.components | {"safety_checker": None}, requires_safety_checker=False
        )
        for variant in (self.pipeline, self.unchecked_pipeline):
            variant.set_progress_bar_config(disable=True)

    @classmethod
    def load(cls, metadata: EditorMetadata, directory: Path) -> Self:
        import transformers  # Slow to import, and only this editor needs it.

        unet = weights.load_model(diffusers.UNet2DConditionModel, directory / "unet")
        vae = weights.load_model(diffusers.AutoencoderKL, directory / "vae")
        with (
            weights.translate_read_errors(directory),
            weights.silence_logging(transformers.logging),
        ):
            pipeline = diffusers.StableDiffusionInstructPix2PixPipeline.from_pretrained(
                directory, unet=unet, vae=vae, dtype=torch.float32, local_files_only=True
            )
            return cls(metadata, pipeline.to(get_device()))

    def save(self, directory: Path) -> None:
        for component in (self.pipeline, self.pipeline.unet, self.pipeline.vae):
            component.register_to_config(_name_or_path="")  # It must not contain a local path.
        with weights.translate_write_errors(directory):
            self.pipeline.save_pretrained(directory)
        self.metadata.write(directory)

    @property
    def protected_module(self) -> nn.Module:
        return self.pipeline.unet

    @property
    def size(self) -> int:
        return int(self.pipeline.unet.config.sample_size * self.pipeline.vae_scale_factor)

    def for_inference(self) -> Self:
        return self

    @torch.no_grad()
    def compute_latents(self, pixels: Tensor, seed: int) -> Tensor:
        return self.pipeline.vae.encode(to_float(pixels.to(get_device()))).latent_dist.mode()

    def edit(self, pixels: Tensor, request: EditRequest) -> Tensor:
        sampling = self.metadata.sampling
        pipeline = self.pipeline if request.run_safety_checker else self.unchecked_pipeline
        with _pipeline_lock:
            outputs = pipeline(
                prompt=self.get_prompts(self.metadata, pixels, request),
                image=pixels / 255 if request.latents is None else request.latents,
                num_inference_steps=sampling.steps,
                guidance_scale=sampling.guidance,
                image_guidance_scale=sampling.image_guidance,
                eta=sampling.eta,
                generator=create_image_generators(pixels, request.seed, "sample"),
                output_type="pt",
            ).images
        return quantize_outputs(2 * outputs - 1)

    @classmethod
    def get_setting_ranges(cls, sampling: SamplingConfig) -> SettingRanges:
        return super().get_setting_ranges(sampling) | {
            key: widen_range(bounds, getattr(sampling, key))
            for key, bounds in GUIDANCE_RANGES.items()
        }

    @classmethod
    def get_request_variants(cls, sampling: SamplingConfig) -> Variants:
        ranges = cls.get_setting_ranges(sampling)
        (low, high), (image_low, image_high) = ranges["guidance"], ranges["image_guidance"]
        scales = [(low, image_low), (3, image_high), (high, image_low), (high, image_high)]
        return {"other prompts": {}} | {
            f"guidance {text:g}, image guidance {image:g}": {
                "guidance": text,
                "image_guidance": image,
            }
            for text, image in scales
        }
