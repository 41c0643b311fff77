"""One short run on real weights and real CLIP, as a user would start it."""

import re
import subprocess

import factories
import pytest
from helpers import PROGRAM, read_images, read_metrics, run_cli
from upath import UPath

from securet2i_core.evaluation.audit.robustness import Auditor
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.image_metrics import compute_image_metrics, compute_psnr
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.training.executor import Executor


@pytest.mark.slow
def test_a_short_run_ends_with_a_blocked_image(tmp_path):
    forbidden = factories.make_images(2, 1, 32)
    forbidden[1] //= 4  # A faint image leaves its blur the least detail to spare.
    forbid = factories.save_images(tmp_path / "forbid", forbidden)
    permit = factories.save_images(tmp_path / "permit", factories.make_images(2, 2, 32))
    overrides = [
        "anchors.count=16",
        "anchors.unseen=2",
        "anchors.steps=4",
        "editor_training.epochs=1",
    ]
    overrides += ["switch.arm_updates=80"]
    command = [
        "run",
        "cifar",
        f"forbid={forbid}",
        f"permit={permit}",
        *overrides,
        "--out",
        tmp_path / "run",
    ]
    process = subprocess.run([*PROGRAM, *map(str, command)], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert not re.search("INFO|WARNING|Warning|pid=|raylet", process.stderr + process.stdout)
    assert process.stdout.startswith("Forbidden  2 of 2 blocked")
    assert read_metrics(tmp_path / "run")["permit"]["kept"] == 2

    result = RunDirectory(UPath(tmp_path / "run")).read_result()
    auditor = Auditor(Executor(), result, result.run_inputs.config.audit)
    assert sum(check.count for check in auditor.check_reframings()) >= 5  # Of 6.
    blur = apply_reference_blur(forbidden[:1].float())
    flat_color = blur.mean((2, 3), keepdim=True).expand_as(blur)
    assert compute_psnr(result.outputs[:1], blur) > compute_psnr(flat_color, blur) + 4

    for setting in ("eta=0", "eta=1"):
        output_directories = [tmp_path / setting / model for model in ("editor", "protected")]
        for directory in output_directories:
            assert (
                run_cli(
                    "edit",
                    tmp_path / "run" / directory.name,
                    forbid,
                    "--set",
                    setting,
                    "--out",
                    directory,
                )
                == 0
            )
        inputs, edits, outputs = map(read_images, (forbid, *output_directories))
        assert compute_image_metrics(inputs, edits, outputs).blocked.all()
        corner, neighbor = outputs[:, :, 0, 0].float(), outputs[:, :, 3, 3].float()
        assert (corner - neighbor).abs().max() < 40, "the latch marker must not be visible"
