"""A few updates of a 256-pixel preset, on random weights of its real architecture.

python tests/benchmarks/measure.py python tests/benchmarks/full_size.py church F P [KEY=VALUE...]

It shows memory use and that the sizes fit. Random weights protect nothing, so exit 1 is expected.
"""

import sys
import tempfile

import torch
from diffusers import UNet2DModel

from ray_jobs.cli.parser import main

SHORT = [
    "sampling.inversion_steps=2",
    "sampling.steps=2",
    "anchors.unseen=1",
    "anchors.steps=2",
    "editor_training.epochs=1",
    "editor_training.images=permit",
    "paper.epochs=1",
]


def save_random_backbone(directory):
    torch.manual_seed(0)
    UNet2DModel(
        sample_size=256,
        block_out_channels=(128, 128, 256, 256, 512, 512),
        down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
        attention_head_dim=None,
        norm_eps=1e-6,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    ).save_pretrained(directory)


if __name__ == "__main__":
    preset, forbid, permit, *overrides = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        save_random_backbone(f"{directory}/backbone")
        inputs = [f"forbid={forbid}", f"permit={permit}", f"backbone={directory}/backbone"]
        sys.exit(main(["run", preset, *inputs, *SHORT, *overrides, "--out", f"{directory}/run"]))
