"""The run and model directories of every earlier format must open, edit, audit and update."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import factories
import numpy as np
import pytest
import torch
from factories import STORED_DIRECTORY
from helpers import read_images
from upath import UPath

import securet2i
from securet2i_core.editors import inference
from securet2i_core.evaluation.audit.attacks import run_attacks
from securet2i_core.evaluation.audit.robustness import Auditor
from securet2i_core.gating.unet.artifacts import assemble_editor
from securet2i_core.ops.image_metrics import compute_psnr
from securet2i_core.preparation.list_update import plan_list_update, prepare_list_update
from securet2i_core.recipes.runner import protect_editor
from securet2i_core.runs.directory import RunDirectory, summarize_result
from securet2i_core.runs.html import render_template
from securet2i_core.training.executor import Executor
from securet2i_core.utils.storage import FORMAT_VERSION
from securet2i_core.utils.timer import PhaseTimer

VERSIONS = ["version1", "version2", "version3"]
VARIANTS = [
    f"version3_variants/{name}"
    for name in ("asyrp", "effdiff", "blended", "subject", "whole", "instructpix2pix")
]
MIN_PSNR_DB = 35
"""The stored pixels depend on the precision and rounding of the processor that made them."""
PREDICT_SCRIPT = """
import sys, mlflow, numpy
model = mlflow.pyfunc.load_model("model")
outputs = model.predict(numpy.load("inputs.npy"), params={"seed": int(sys.argv[1])})
numpy.save("outputs.npy", outputs)
"""


@pytest.fixture(autouse=True)
def change_to_stored_directory(monkeypatch):
    monkeypatch.chdir(STORED_DIRECTORY)  # Blended's `clip_model` is a relative path.


def read_run(name):
    return RunDirectory(UPath(STORED_DIRECTORY / name)).read_result()


@pytest.mark.parametrize("name", VERSIONS + VARIANTS)
def test_a_stored_run_reproduces_its_counts_and_pixels(name):
    run, metrics = (
        read_run(name),
        json.loads((STORED_DIRECTORY / name / "metrics.json").read_text()),
    )
    assert run.get_counts().items() <= metrics.items()
    assert run.protected.weights_hash == metrics["weights"]

    run_inputs = run.run_inputs
    pixels, seed = run_inputs.dataset.inputs, run_inputs.scoring_seed
    for model, expected in ((run_inputs.editor, run_inputs.edits), (run.protected, run.outputs)):
        outputs = inference.edit_images(Executor(), "Editing", model, pixels, seed)
        assert compute_psnr(outputs, expected).min() > MIN_PSNR_DB


def test_edit_reads_a_failed_run_of_format_3_and_says_that_it_failed(tmp_path, capsys):
    run = read_run("version3")
    inputs = factories.save_images(tmp_path / "inputs", run.run_inputs.dataset.inputs)
    securet2i.edit("version3/protected", inputs, tmp_path / "edits", run.run_inputs.scoring_seed)
    assert compute_psnr(read_images(tmp_path / "edits"), run.outputs).min() > MIN_PSNR_DB
    assert "NOT PROTECTED" in capsys.readouterr().err


@pytest.mark.parametrize("name", VERSIONS)
def test_stored_artifacts_rebuild_the_stored_model(name):
    run = read_run(name)
    rebuilt, stored = assemble_editor(run.run_inputs.editor, run.artifacts), run.protected.load()
    for (key, actual), expected in zip(
        rebuilt.named_parameters(), stored.parameters(), strict=True
    ):
        # The latch's time projection is a least-squares fit, which amplifies rounding errors.
        tolerance = 1e-3 if "time_emb_proj" in key else 1e-5
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1.3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version1", *VARIANTS])
def test_a_stored_run_is_audited_and_its_leaks_are_found(name):
    """These runs were trained for a few updates only, and block nothing."""
    run = read_run(name)
    auditor = Auditor(Executor(), run, run.run_inputs.config.audit.replace(max_images=1))
    checks = [*auditor.check_lists(), *auditor.check_corruptions()]
    checks += auditor.check_reframings()
    checks += [*auditor.check_editor_settings(), *auditor.check_requests(), *run_attacks(auditor)]
    assert (checks[0].count, checks[0].passed) == (0, False)
    assert any(check.passed is False for check in checks if check.group == "Editor settings")
    groups, has_fixed_edit = {check.group for check in checks}, bool(run.run_inputs.config.target)
    assert ("Stated limits" in groups) == has_fixed_edit
    assert ("Prompts, guidance and masks" in groups) != has_fixed_edit
    assert "100 steps" in render_template("audit.html", checks=checks, passed=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", VERSIONS + VARIANTS[:-1])
def test_a_stored_run_is_updated_from_its_artifacts(name, tmp_path):
    """The stored runs' image files do not exist, so the revoked one is matched by its path."""
    run = read_run(name)
    revoked = run.run_inputs.dataset.records[0]
    added = factories.save_images(tmp_path / "added", factories.make_images(1, seed=9))
    update = plan_list_update(run.run_inputs, [str(added)], [revoked.path])
    update = replace(update, config=update.config.replace(clip_model="local-dir:clip"))
    run_inputs = prepare_list_update(Executor(), run.run_inputs, update)
    directory = RunDirectory(UPath(tmp_path / "run"))
    result = protect_editor(
        Executor(),
        run_inputs,
        directory.work_directory,
        PhaseTimer(),
        run.artifacts,
        update.changed,
    )
    directory.write_config(update.config)
    directory.write_contents(result)
    directory.finish(result, summarize_result(result) | {"seconds": {"total": 0}})

    updated = directory.read_result()
    splits = {record.path: record.role for record in updated.run_inputs.dataset.records}
    assert (splits[str(added / "added0.png")], splits[revoked.path]) == ("forbid", "permit")
    assert updated.protected.weights_hash != run.protected.weights_hash
    assert updated.artifacts.keys() == run.artifacts.keys()
    assert not {job.name for job in result.jobs} & {"editor", "repair", "arm"}
    editor, pixels = updated.run_inputs.editor, run.run_inputs.dataset.inputs
    edits = inference.edit_images(Executor(), "", editor, pixels, run.run_inputs.scoring_seed)
    assert compute_psnr(edits, run.run_inputs.edits).min() > MIN_PSNR_DB


@pytest.mark.slow
def test_a_model_logged_by_release_0_6_0_loads_and_predicts(tmp_path):
    """Uses a new process, because the model imports its own stored copy of `securet2i_core`."""
    run = read_run("version3")
    shutil.unpack_archive("version3_variants/logged_model.zip", tmp_path / "model")
    np.save(tmp_path / "inputs.npy", run.run_inputs.dataset.inputs.permute(0, 2, 3, 1).numpy())
    command = [sys.executable, "-c", PREDICT_SCRIPT, str(run.run_inputs.scoring_seed)]
    subprocess.run(command, cwd=tmp_path, check=True)
    outputs = torch.from_numpy(np.load(tmp_path / "outputs.npy")).permute(0, 3, 1, 2)
    assert compute_psnr(outputs, run.outputs).min() > MIN_PSNR_DB


def test_a_run_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "metrics.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(securet2i.UserError, match="upgrade securet2i"):
        RunDirectory(UPath(tmp_path)).read_result()
