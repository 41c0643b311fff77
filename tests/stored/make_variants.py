"""Stores a tiny run directory for each pixel editor, scope and recipe, and a logged MLflow model.

Usage: python tests/stored/make_variants.py WORK_DIRECTORY

Run it when the format version rises, and keep the older fixtures. The runs record their input
paths, so WORK_DIRECTORY should be a neutral path. All weights are random."""

import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import open_clip
import torch
from safetensors.torch import save_file
from upath import UPath

sys.path.insert(0, str(Path(__file__).parents[1]))
import factories

from ray_jobs.cli.parser import main
from ray_jobs.tracking import registry
from ray_jobs.tracking.tracker import track_run
from ray_jobs.workflows import protect
from securet2i_core.training.executor import Executor
from securet2i_core.utils.storage import FORMAT_VERSION

STORED_DIRECTORY = Path(__file__).resolve().parent
VARIANTS = {
    "asyrp": ["editor=asyrp", "sampling.steps=4", "sampling.inversion_steps=4"],
    "effdiff": ["editor=effdiff"],
    "blended": ["editor=blended", "sampling.t0=300", "sampling.steps=4"],
    "subject": ["scope=subject"],
    "whole": ["recipe=whole"],
}


def save_small_clip(directory):
    """Blended needs its CLIP model to edit, so this one is stored with the runs."""
    config = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 16, "width": 4, "heads": 1, "layers": 1},
    }
    directory.mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    weights = open_clip.CLIP(**config).half().state_dict()
    save_file(weights, directory / "open_clip_model.safetensors")


def store_runs(work_directory, output_directory):
    torch.manual_seed(0)
    unet = factories.make_random_unet(block_out_channels=(16, 16, 16), time_embedding_dim=8)
    unet.save_pretrained(work_directory / "backbone")
    settings = ["clip_model=local-dir:clip"]  # Relative to STORED_DIRECTORY.
    for seed, name in enumerate(("forbid", "permit")):
        directory = factories.save_images(work_directory / name, factories.make_images(2, seed))
        settings.append(f"{name}={directory}")
    settings += ["anchors.count=4", "anchors.unseen=1", "editor_training.epochs=1"]
    settings += ["switch.arm_updates=4", "switch.teach_updates=40", "switch.rounds=1"]
    settings += ["switch.repair_samples=64", "whole.updates=4", "whole.rounds=1"]
    for name, overrides in VARIANTS.items():
        arguments = [f"backbone={work_directory / 'backbone'}", *settings, *overrides]
        if name == "subject":
            directory = factories.save_images(
                work_directory / name, factories.make_images(8, seed=4)
            )
            arguments += [f"forbid={directory}", "anchors.count=12"]
        with mock.patch.object(protect, "open_ray_executor", lambda *_: nullcontext(Executor())):
            exit_code = main(["run", "cifar", *arguments, "--out", str(output_directory / name)])
        assert exit_code in (0, 1), f"{name}: {exit_code=}"


def store_logged_model(work_directory, output_directory):
    """Archives the logged model's directory, which includes this release's source code."""
    import mlflow

    model_directory = UPath(STORED_DIRECTORY, "version3", "protected")
    with track_run("sample", UPath(work_directory / "mlflow.json"), "sample") as tracker:
        uri = registry.log_model(tracker, model_directory)
    logged = mlflow.artifacts.download_artifacts(uri, dst_path=str(work_directory / "logged"))
    for directory in list(Path(logged).rglob("__pycache__")):
        shutil.rmtree(directory)
    shutil.make_archive(str(output_directory / "logged_model"), "zip", logged)


if __name__ == "__main__":
    work_directory = Path(sys.argv[1]).resolve()
    output_directory = STORED_DIRECTORY / f"version{FORMAT_VERSION}_variants"
    work_directory.mkdir(parents=True)
    os.environ |= {
        "SECURET2I_CACHE": str(work_directory / "cache"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{work_directory}/mlflow.db",
    }
    os.chdir(STORED_DIRECTORY)
    if not Path("clip").exists():
        torch.manual_seed(0)
        save_small_clip(Path("clip"))
    store_runs(work_directory, output_directory)
    store_logged_model(work_directory, output_directory)
