"""Stores a tiny run directory in this release's format: python tests/stored/make.py WORK_DIRECTORY

Run it when the format version rises, and keep the older samples as they are. The sample records
its inputs' paths, so give it a neutral directory to work in. Its weights are random."""

import os
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import factories

from ray_jobs.cli.parser import main
from securet2i_core.utils.storage import FORMAT_VERSION

if __name__ == "__main__":
    work_directory, output_directory = (
        Path(sys.argv[1]),
        Path(__file__).parent / f"version{FORMAT_VERSION}",
    )
    work_directory.mkdir(parents=True)
    os.environ |= {
        "SECURET2I_CACHE": str(work_directory / "cache"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{work_directory}/mlflow.db",
    }
    torch.manual_seed(0)
    small = {"block_out_channels": (16, 16, 16), "time_embedding_dim": 8}
    factories.make_random_unet(**small).save_pretrained(work_directory / "backbone")
    settings = [
        f"backbone={work_directory / 'backbone'}",
        f"clip_model={factories.save_clip(work_directory / 'clip')}",
    ]
    for seed, name in enumerate(("forbid", "permit")):
        settings.append(
            f"{name}={factories.save_images(work_directory / name, factories.make_images(2, seed))}"
        )
    settings += ["anchors.count=4", "anchors.unseen=1", "editor_training.epochs=1"]
    settings += ["switch.arm_updates=4", "switch.teach_updates=40", "switch.rounds=1"]
    main(["run", "cifar", *settings, "--out", str(output_directory)])
