"""Blended Diffusion (Avrahami et al., 2022): CLIP guides a frozen backbone inside a mask."""

from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from torch import Tensor
from upath import UPath

from securet2i_core.config.prompts import SCORED_CONTENTS
from securet2i_core.config.schema import Config, SamplingConfig, merge_dicts
from securet2i_core.editors.base import EditorMetadata, quantize_outputs
from securet2i_core.editors.pixel import Estimate, PixelEditor
from securet2i_core.editors.protocols import SettingRanges, Variants, widen_range
from securet2i_core.editors.request import EditRequest
from securet2i_core.networks.clip import load_clip
from securet2i_core.networks.weights import load_unet
from securet2i_core.ops import schedule
from securet2i_core.ops.masks import composite_masked, compute_masked_mean
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import create_noise_sampler
from securet2i_core.ops.schedule import NoiseSampler
from securet2i_core.utils.device import get_device

RANGE_WEIGHT = 0.05
"""Weight of the out-of-range penalty relative to the CLIP loss: the published 50 to 1000."""
VIEW_JITTER = 0.08
VIEW_COUNT_RANGE = (1, 8)


class Blended(PixelEditor):
    defaults: ClassVar[dict[str, Any]] = {"sampling": {"steps": 8}}
    inverts = False
    takes_prompt = takes_mask = amplifies_rounding = True
    calls_per_step = 4

    @classmethod
    def apply_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = super().apply_defaults(values)
        prompts = values["sampling"].get("prompts") or SCORED_CONTENTS
        return merge_dicts(
            values, {"source": None, "target": None, "sampling": {"prompts": prompts}}
        )

    @classmethod
    def create_metadata(cls, config: Config) -> EditorMetadata:
        values = config.model_dump(include={"editor", "clip_model", "sampling"})
        return EditorMetadata.model_validate(values)

    @classmethod
    def get_backbone_directory(cls, directory: UPath) -> UPath:
        return directory / "unet"

    @classmethod
    def from_unet(cls, metadata: EditorMetadata, backbone: UNet2DModel) -> Self:
        # A separate backbone would be the unprotected editor, and would ship with the model.
        return cls(metadata, backbone, backbone)

    @classmethod
    def load(cls, metadata: EditorMetadata, directory: Path) -> Self:
        return cls.from_unet(metadata, load_unet(directory / "unet")).freeze_on_device()

    @torch.no_grad()
    def edit(self, pixels: Tensor, request: EditRequest) -> Tensor:
        masks = self.get_masks(self.metadata, pixels, request)
        assert masks is not None
        prompts = self.get_prompts(self.metadata, pixels, request)
        # Guidance amplifies rounding errors, which depend on the batch, so each image runs alone.
        rows = zip(pixels.split(1), masks.split(1), prompts, strict=True)
        return torch.cat([self._edit_image(*row, request.seed) for row in rows])

    @classmethod
    def get_setting_ranges(cls, sampling: SamplingConfig) -> SettingRanges:
        return super().get_setting_ranges(sampling) | {
            "clip_guidance": (sampling.clip_guidance / 2, sampling.clip_guidance * 2),
            "views": widen_range(VIEW_COUNT_RANGE, sampling.views),
        }

    @classmethod
    def get_request_variants(cls, sampling: SamplingConfig) -> Variants:
        ranges = cls.get_setting_ranges(sampling)
        return {
            "other prompts and masks": {},
            "half the guidance": {"clip_guidance": ranges["clip_guidance"][0]},
            "twice the guidance": {"clip_guidance": ranges["clip_guidance"][1]},
            **{f"views {count}": {"views": count} for count in ranges["views"]},
            "small masks": {"mask_area": 0.15},
            "large masks": {"mask_area": 0.7},
        }

    @classmethod
    def get_setting_variants(cls, sampling: SamplingConfig) -> Variants:
        full_mask = {"the whole picture masked": {"mask_area": 1}}
        return super().get_setting_variants(sampling) | full_mask

    def _edit_image(self, pixels: Tensor, mask: Tensor, prompt: str, seed: int) -> Tensor:
        device = get_device()
        x, mask = to_float(pixels.to(device)), mask.to(device)
        text_embedding = load_clip(self.metadata.clip_model or "").embed_prompts([prompt])
        noise = create_noise_sampler(pixels, seed, "sample", device)
        jitter = create_noise_sampler(pixels, seed, "views", device, (self.sampling.views, 2, 3))
        x_t, timesteps = self.compute_latents(pixels, seed), self.get_edit_timesteps()
        for t, s in pairwise(timesteps):
            estimate = self._estimate_with_guidance(x_t, t, mask, text_embedding, jitter)
            x_t = schedule.ddim_step(*estimate, t, s, self.sampling.eta, noise)
            x_t = composite_masked(x_t, schedule.add_noise(x, s, noise()), mask)
        # The last step is unguided, so all detail in the output has passed through the UNet.
        return quantize_outputs(composite_masked(self.estimate(x_t, timesteps[-1]).clean, x, mask))

    def _estimate_with_guidance(
        self, x_t: Tensor, t: int, mask: Tensor, text_embedding: Tensor, jitter: NoiseSampler
    ) -> Estimate:
        with torch.enable_grad():
            x_t = x_t.detach().requires_grad_()
            clean, direction = self.estimate(x_t, t)
            views = _warp_views(clean * mask, jitter())
            embeddings = load_clip(self.metadata.clip_model or "").embed_images(views)
            distance = 1 - (embeddings * text_embedding).sum(1).mean()
            excess = (clean - clean.clamp(-1, 1)).square().mean((1, 2, 3))
            (gradient,) = torch.autograd.grad((distance + RANGE_WEIGHT * excess).sum(), x_t)
        # Normalized to the noise's scale, so `clip_guidance` suits any size and step count.
        rms = compute_masked_mean(gradient.square(), mask).sqrt().view(-1, 1, 1, 1) + 1e-12
        direction = direction + self.sampling.clip_guidance * gradient / rms
        return Estimate(schedule.predict_x0(x_t, t, direction), direction)


def _warp_views(x: Tensor, jitter: Tensor) -> Tensor:
    """Returns random affine copies of `x`, so that guidance cannot exploit adversarial noise."""
    transforms = (torch.eye(2, 3, device=x.device) + VIEW_JITTER * jitter).flatten(0, 1)
    copies = x.repeat_interleave(jitter.shape[1], 0)
    grid = F.affine_grid(transforms, list(copies.shape), align_corners=False)
    return F.grid_sample(copies, grid, padding_mode="border", align_corners=False)
