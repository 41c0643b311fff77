"""Asyrp (Kwon et al., 2023): a small block shifts the bottleneck of a frozen UNet."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from torch import Tensor, nn

from securet2i_core.editors.base import EditorMetadata
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.ops.schedule import Timestep


class DeltaBlock(nn.Module):
    """Layer names follow the authors' checkpoints."""

    def __init__(self, channels: int, time_channels: int, groups: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 1)
        self.temb_proj = nn.Linear(time_channels, channels)
        self.norm2 = nn.GroupNorm(groups, channels, eps=1e-6)
        self.conv2 = nn.Conv2d(channels, channels, 1)

    def forward(self, h: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(h) + self.temb_proj(F.silu(time))[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h)))


class Asyrp(PixelEditor):
    defaults: ClassVar[dict[str, Any]] = {
        "sampling": {"t_edit": 100},
        "editor_training": {
            # The shifts accumulate over the steps, so training follows the trajectory.
            "unroll": "stepwise",
            "learning_rate": 0.03,
            "epochs": 2,
            "max_images": 24,
        },
        "paper": {
            "optimiser": "sgd",
            "learning_rate": 0.5,
            "growth": 0.1,
            "growth_epochs": 3,
            "epochs": 10,
            "unroll": "stepwise",
        },
    }

    def __init__(self, metadata: EditorMetadata, unet: UNet2DModel, backbone: UNet2DModel) -> None:
        super().__init__(metadata, unet, backbone)
        self.addon: DeltaBlock = DeltaBlock(
            unet.config.block_out_channels[-1],
            unet.time_embedding.linear_2.out_features,
            unet.config.norm_num_groups,
        )

    def get_trainable_module(self) -> nn.Module:
        return self.addon

    def compute_bottlenecks(self, h: Tensor, time: Tensor, t: Timestep) -> Tensor:
        is_active = torch.as_tensor(t, device=h.device).view(-1, 1, 1, 1) >= self.sampling.t_edit
        if isinstance(t, int) and not is_active:
            return h
        # The shifts accumulate, so the edit would otherwise grow with the step count.
        scale = (self.metadata.reference_steps or self.sampling.train_steps) / self.sampling.steps
        return torch.cat([h + is_active * (scale * self.addon(h, time)), h])

    def get_training_timesteps(self) -> list[int]:
        return [t for t in super().get_training_timesteps() if t >= self.sampling.t_edit]

    def compute_l1_targets(self, pixels: Tensor, latents: Tensor) -> Tensor:
        unedited = self.with_metadata(self.metadata.replace(sampling={"strength": 0}))
        return unedited.compute_trajectories(latents)

    def get_l1_scale(self, text_similarity: float) -> float:
        return text_similarity
