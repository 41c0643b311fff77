import os

import factories
import pytest
import torch
from diffusers import UNet2DModel
from safetensors.torch import save_file
from upath import UPath

from ray_jobs.cli.parser import main
from securet2i_core.editors.asyrp import DeltaBlock
from securet2i_core.editors.reference import EditorRef
from securet2i_core.networks.backbone import find_unet
from securet2i_core.networks.weights import load_unet


def to_original_layout(unet):
    """Walks the modules as the original DDPM code builds them."""
    weights = {}

    def add_layer(name, layer, as_conv=False):
        if layer is not None:
            weights[f"{name}.weight"] = layer.weight[..., None, None] if as_conv else layer.weight
            weights[f"{name}.bias"] = layer.bias

    def add_resnet(name, resnet):
        for part in ("norm1", "conv1", "norm2", "conv2"):
            add_layer(f"{name}.{part}", getattr(resnet, part))
        add_layer(f"{name}.temb_proj", resnet.time_emb_proj)
        add_layer(f"{name}.nin_shortcut", resnet.conv_shortcut)

    def add_attention(name, attention):
        add_layer(f"{name}.norm", attention.group_norm)
        layers = (attention.to_q, attention.to_k, attention.to_v, attention.to_out[0])
        for part, layer in zip(("q", "k", "v", "proj_out"), layers, strict=True):
            add_layer(f"{name}.{part}", layer, as_conv=True)

    add_layer("temb.dense.0", unet.time_embedding.linear_1)
    add_layer("temb.dense.1", unet.time_embedding.linear_2)
    add_layer("conv_in", unet.conv_in)
    add_layer("norm_out", unet.conv_norm_out)
    add_layer("conv_out", unet.conv_out)
    add_resnet("mid.block_1", unet.mid_block.resnets[0])
    add_attention("mid.attn_1", unet.mid_block.attentions[0])
    add_resnet("mid.block_2", unet.mid_block.resnets[1])
    for direction, blocks in (("down", unet.down_blocks), ("up", unet.up_blocks[::-1])):
        for level, block in enumerate(blocks):
            for index, resnet in enumerate(block.resnets):
                add_resnet(f"{direction}.{level}.block.{index}", resnet)
            for index, attention in enumerate(getattr(block, "attentions", [])):
                add_attention(f"{direction}.{level}.attn.{index}", attention)
            for sampler in getattr(block, f"{direction}samplers") or []:
                add_layer(f"{direction}.{level}.{direction}sample.conv", sampler.conv)
    return {name: tensor.detach() for name, tensor in weights.items()}


@pytest.mark.slow
def test_the_real_backbone_survives_its_original_layout(tmp_path):
    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    torch.save(to_original_layout(unet), tmp_path / "model.ckpt")
    assert main(["import", str(tmp_path / "model.ckpt"), "--out", str(tmp_path / "m")]) == 0
    imported, x = UNet2DModel.from_pretrained(tmp_path / "m" / "unet"), torch.randn(1, 3, 32, 32)
    assert imported.config.sample_size == 32
    torch.testing.assert_close(imported(x, 300).sample, unet(x, 300).sample)


def test_editors_are_imported_onto_their_backbone(tmp_path, capsys):
    base, tuned = (
        factories.make_random_unet(block_out_channels=(32, 64, 64), norm_num_groups=32)
        for _ in range(2)
    )
    delta = DeltaBlock(64, 128, 32).state_dict()
    files = {
        "base": to_original_layout(base),
        "tuned": to_original_layout(tuned),
        "delta": {"0": delta},
    }
    for name, content in files.items():
        torch.save(content, tmp_path / f"{name}.pth")

    def run_import(name, *options):
        return main(
            ["import", str(tmp_path / f"{name}.pth"), "--out", str(tmp_path / name), *options]
        )

    assert run_import("delta") == 2 and "needs --backbone" in capsys.readouterr().err
    assert run_import("base") == 0
    for name in ("tuned", "delta"):
        assert (
            run_import(name, "--backbone", str(tmp_path / "base"), "--source", "a", "--target", "b")
            == 0
        )
    diffusionclip, asyrp = (
        EditorRef.from_directory(UPath(tmp_path / name)).load() for name in ("tuned", "delta")
    )
    assert torch.equal(diffusionclip.unet.conv_in.weight, tuned.conv_in.weight)
    assert torch.equal(diffusionclip.backbone.conv_in.weight, base.conv_in.weight)
    assert torch.equal(asyrp.addon.conv2.weight, delta["conv2.weight"])


def test_a_safetensors_file_is_imported_or_used_as_a_backbone(tmp_path, capsys):
    unet = factories.make_random_unet(block_out_channels=(32, 64, 64), norm_num_groups=32)
    weights, file = to_original_layout(unet), tmp_path / "x.safetensors"
    save_file(weights, file)
    assert main(["import", str(file), "--out", str(tmp_path / "model")]) == 0
    for name in (file, tmp_path / "model"):
        assert torch.equal(load_unet(find_unet(str(name))).conv_in.weight, unet.conv_in.weight)
    del weights["conv_in.bias"]
    save_file(weights, file)
    assert main(["import", str(file), "--out", str(tmp_path / "other")]) == 2
    assert "conv_in.bias" in capsys.readouterr().err


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, capsys, zipped):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": CreatesDirectory()}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert main(["import", str(tmp_path / "a.pth"), "--out", str(tmp_path / "m")]) == 2
    assert "never run" in capsys.readouterr().err and not (tmp_path / "ran").exists()
