"""Small test versions of the backbone, CLIP and the user's images."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from PIL import Image
from safetensors.torch import save_file

from securet2i_core.config.loader import to_yaml
from securet2i_core.config.schema import Config, merge_dicts
from securet2i_core.ops.pixels import to_pixels

SIZE = 16
STORED_DIRECTORY = Path(__file__).parent / "stored"
SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


def make_random_unet(**changes):
    settings = {
        "sample_size": SIZE,
        "block_out_channels": (32, 32, 32),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": None,
        "downsample_padding": 0,
    }
    return UNet2DModel(**settings | changes).eval()


def make_images(count, seed, size=SIZE):
    """Returns uint8 (count, 3, size, size): smooth color with a few hard-edged patches."""
    generator = torch.Generator().manual_seed(seed)
    coarse, fine = (torch.randn(count, 3, side, side, generator=generator) for side in (3, 7))
    patches = F.interpolate(fine[:, :1].sign(), size)
    return to_pixels(0.45 * F.interpolate(coarse, size, mode="bicubic") + 0.3 * patches)


def save_images(directory, pixels):
    directory.mkdir(parents=True)
    for index, image in enumerate(pixels):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(
            directory / f"{directory.name}{index}.png"
        )
    return directory


def save_clip(directory):
    model = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {
            "context_length": 16,
            "vocab_size": 49408,
            "width": 16,
            "heads": 1,
            "layers": 1,
        },
    }
    directory.mkdir()
    torch.manual_seed(0)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": model}))
    save_file(open_clip.CLIP(**model).state_dict(), directory / "open_clip_model.safetensors")
    return f"local-dir:{directory}"


class Workspace:
    """A backbone trained on `make_images`, image lists, and a config that runs in seconds."""

    def __init__(self, root):
        self.root = root
        shutil.copytree(STORED_DIRECTORY / "backbone", root / "backbone")
        self.forbid = save_images(root / "forbid", make_images(4, seed=1))
        self.permit = save_images(root / "permit", make_images(4, seed=2))
        self.others = save_images(root / "others", make_images(24, seed=3))
        self.values = {
            "forbid": str(self.forbid),
            "permit": str(self.permit),
            "others": str(self.others),
            "backbone": str(root / "backbone"),
            "source": "a photo",
            "target": "a <b>sketch</b>",
            "clip_model": save_clip(root / "clip"),
            "sampling": {"t0": 500, "steps": 8, "inversion_steps": 8, "train_steps": 3},
            "anchors": {"count": 20, "unseen": 4},
            "editor_training": {"epochs": 1, "max_images": 8},
            "switch": {"teach_updates": 1000, "arm_updates": 150, "repair_samples": 128},
            "paper": {"epochs": 1, "batch": 2},
            "audit": {"limit_images": 2},
            "metrics": {"extractor": "timm/resnet18.a1_in1k"},
        }
        self.config_file = root / "tiny.yaml"
        self.config_file.write_text(to_yaml(self.config()))

    def config(self, **changes):
        return Config(**merge_dicts(self.values, changes))
