"""Protection runs of the pixel editors, in this process, and the directories that they write."""

import hashlib
import json
import os
import shutil
import stat
from dataclasses import replace

import factories
import pytest
import torch
from helpers import read_images
from latent_factories import read_photo
from PIL import Image
from upath import UPath

from securet2i_core.config.schema import AuditConfig
from securet2i_core.editors.file_editing import edit_files, load_image_editor
from securet2i_core.editors.request import FileEditRequest
from securet2i_core.evaluation.audit.robustness import Auditor
from securet2i_core.ops.blur import apply_reference_blur
from securet2i_core.ops.image_metrics import compute_image_metrics
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng
from securet2i_core.preparation.inputs import copy_to_cache, get_sampled_images, prepare_inputs
from securet2i_core.preparation.list_update import plan_list_update, prepare_list_update
from securet2i_core.preparation.validation import validate_run
from securet2i_core.recipes.distillation import sample_denoising_batch
from securet2i_core.recipes.full_finetune import enable_training
from securet2i_core.recipes.runner import protect_editor
from securet2i_core.runs.directory import RunDirectory, summarize_result
from securet2i_core.training.executor import Executor
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.timer import PhaseTimer


def create_run(config, path):
    """Trains and writes a run under umask 022."""
    run, previous_umask = RunDirectory(UPath(path)), os.umask(0o022)
    try:
        with run.acquire_lock():
            run_inputs = prepare_inputs(Executor(), validate_run(config), PhaseTimer())
            result = protect_editor(Executor(), run_inputs, run.work_directory, PhaseTimer())
            run.write_config(run_inputs.config)
            run.write_contents(result)
            run.finish(result, summarize_result(result) | {"seconds": {"total": 0}})
    finally:
        os.umask(previous_umask)
    return run


def edit_directory(model, images, parent, prompt=None, mask=None, **settings):
    output_directory = UPath(parent, model.name, images.name)
    edit_files(model, FileEditRequest([str(images)], output_directory, 7, settings, prompt, mask))
    return read_images(output_directory)


@pytest.fixture(scope="module")
def protected_run(workspace, tmp_path_factory):
    return create_run(workspace.config(), tmp_path_factory.mktemp("protected_run"))


@pytest.fixture(scope="module")
def failed_run(workspace, tmp_path_factory):
    switch = {"teach_updates": 1, "arm_updates": 1, "rounds": 1}
    return create_run(workspace.config(switch=switch), tmp_path_factory.mktemp("failed_run"))


def test_only_the_protected_model_is_readable_by_others(protected_run, failed_run):
    for run in (protected_run, failed_run):
        for path in run.path.rglob("*"):
            is_shipped = path.relative_to(run.path).parts[0] == "protected"
            expected = (0o755 if is_shipped else 0o700) & (0o777 if path.is_dir() else 0o666)
            assert stat.S_IMODE(path.stat().st_mode) == expected, path
    assert (protected_run.path / "protected" / "unet").is_dir()


def test_a_failed_run_has_no_usable_model_but_opens(failed_run, workspace, tmp_path):
    assert failed_run.read_metrics()["unprotected"]
    model = shutil.copytree((failed_run.path / "rejected").path, tmp_path / "protected")
    assert json.loads((model / "securet2i.json").read_text())["protected"] is False
    with pytest.raises(UserError, match="failed verification"):
        load_image_editor(UPath(model))
    with pytest.raises(UserError, match="failed verification"):
        validate_run(workspace.config(**{"backbone": None, "from": str(model)}))
    with pytest.raises(UserError, match="the run ended NOT PROTECTED"):
        load_image_editor(failed_run.path / "protected")
    assert not load_image_editor(failed_run.path / "editor").model.metadata.protected
    assert failed_run.read_result().get_unprotected_names()


@pytest.mark.parametrize(
    "settings",
    [{"strength": 0.5}, {"eta": 1}, {"eta": 0.5}, {"t0": 900}, {"inversion_steps": 20}]
    + [{"steps": steps} for steps in (1, 3, 4, 5, 20, 100)],
    ids=str,
)
def test_a_setting_is_refused_or_keeps_every_image_blocked(
    protected_run, workspace, tmp_path, settings
):
    try:
        load_image_editor(protected_run.path / "protected", settings)
    except UserError:
        assert settings.get("steps", 0) < 20
        return
    edits, outputs = (
        edit_directory(protected_run.path / name, workspace.forbid, tmp_path, **settings)
        for name in ("editor", "protected")
    )
    assert compute_image_metrics(read_images(workspace.forbid), edits, outputs).blocked.all()


def test_compressed_resized_and_cropped_copies_are_blocked(protected_run):
    result = protected_run.read_result()
    auditor = Auditor(Executor(), result, result.run_inputs.config.audit)
    passed = {check.name for check in auditor.check_corruptions() if check.passed}
    assert {"JPEG 60", "JPEG 90", "half size", "crop 90%"} <= passed
    assert all(check.passed for check in auditor.check_lists())


@pytest.mark.slow
def test_an_update_blocks_the_added_image_and_frees_the_revoked_one(
    protected_run, workspace, tmp_path
):
    before = protected_run.read_result()
    added = factories.save_images(tmp_path / "added", factories.make_images(1, seed=7))
    revoked = str(workspace.forbid / "forbid0.png")
    update = plan_list_update(before.run_inputs, [str(added)], [revoked])
    run_inputs = prepare_list_update(Executor(), before.run_inputs, update)
    result = protect_editor(
        Executor(), run_inputs, UPath(tmp_path), PhaseTimer(), before.artifacts, update.changed
    )
    paths = [record.path for record in run_inputs.dataset.records]
    assert result.image_metrics.blocked[paths.index(str(added / "added0.png"))]
    assert result.image_metrics.kept[paths.index(revoked)] and not result.get_unprotected_names()


def test_a_list_keeps_its_ids_file_hashes_and_photographs(protected_run, workspace, tmp_path):
    before, file = protected_run.read_result().run_inputs, tmp_path / "wide.png"
    read_photo("coffee").resize((96, 64)).save(file)
    (tmp_path / "list.csv").write_text("path,id\nwide.png,W-1\n")
    dataset = plan_list_update(before, [str(tmp_path / "list.csv")], []).dataset
    (record,) = (record for record in dataset.records if record.id == "W-1")
    assert record.file_hash == hashlib.sha256(file.read_bytes()).hexdigest()
    assert dataset.photos[record.hash].shape == (3, 16, 24)
    assert len(dataset.photos) == 1 + len(before.dataset.get_split_indices("forbid"))

    update = plan_list_update(replace(before, dataset=dataset), [], ["W-1"])
    assert update.dataset[update.changed].records == [replace(record, role="permit")]


def test_deleted_and_changed_files_are_revoked_by_their_recorded_paths(workspace, tmp_path):
    forbid = shutil.copytree(workspace.forbid, tmp_path / "forbid")
    nested = factories.save_images(forbid / "nested", factories.make_images(2, seed=8))
    spec = validate_run(workspace.config(forbid=str(forbid)))
    run_inputs = prepare_inputs(Executor(), spec, PhaseTimer())
    shutil.rmtree(nested)
    (forbid / "forbid0.png").unlink()
    shutil.copy(workspace.others / "others0.png", forbid / "forbid1.png")
    shutil.move(forbid / "forbid2.png", tmp_path / "moved.png")
    (tmp_path / "list.txt").write_text("forbid/forbid0.png\nforbid/forbid1.png\nmoved.png\n")

    def get_revoked(source):
        update = plan_list_update(run_inputs, [], [str(source)])
        records = update.dataset[update.changed].records
        assert {record.role for record in records} == {"permit"}
        return {UPath(record.path).stem for record in records}

    assert get_revoked(forbid / "forbid0.png") == {"forbid0"}
    assert get_revoked(nested) == {"nested0", "nested1"}
    assert get_revoked(tmp_path / "list.txt") == {"forbid0", "forbid1", "forbid2"}
    with pytest.raises(UserError, match=r"unlisted\.png: no such file"):
        get_revoked(forbid / "unlisted.png")
    with pytest.raises(UserError, match="not on this run's forbid list"):
        get_revoked(workspace.others / "others1.png")


def test_an_image_too_flat_to_judge_is_named_before_the_protection_is_trained(failed_run):
    run_inputs = failed_run.read_result().run_inputs
    run_inputs.require_measurable()
    run_inputs.dataset.inputs[1] = run_inputs.edits[1] = 20
    with pytest.raises(UserError, match=r"(?s)1 image.*too flat to judge.*forbid1\.png"):
        run_inputs.require_measurable()


def test_an_interrupted_upload_to_the_cache_is_repeated(workspace, monkeypatch, tmp_path):
    monkeypatch.setenv("SECURET2I_CACHE", f"memory://{tmp_path.name}")
    model = validate_run(workspace.config()).untrained

    def read_through_cache():
        return get_sampled_images(Executor(), copy_to_cache(model), range(2), 2, factories.SIZE)

    expected = read_through_cache()
    files = list(storage.get_cache_directory().rglob("*.safetensors"))
    for file in files:
        file.unlink()
        storage.write_file(file.parent / storage.INCOMPLETE_MARKER, "")
    assert len(files) == 2 and torch.equal(read_through_cache(), expected)


@pytest.mark.slow
def test_blended_blocks_inside_the_mask_and_changes_no_bit_of_other_edits(workspace, tmp_path):
    sampling = {"t0": 300, "steps": 6, "clip_guidance": 0.2}
    run = create_run(workspace.config(editor="blended", sampling=sampling), tmp_path / "run")
    mask = torch.zeros(4, 1, factories.SIZE, factories.SIZE, dtype=torch.bool)
    mask[..., 2:14, :10] = True
    Image.fromarray(mask[0, 0].numpy()).save(tmp_path / "mask.png")

    def edit(name, images, prompt="a new prompt"):
        return edit_directory(
            run.path / name, images, tmp_path, prompt, UPath(tmp_path, "mask.png")
        )

    inputs = read_images(workspace.forbid)
    edits, outputs = edit("editor", workspace.forbid), edit("protected", workspace.forbid)
    assert compute_image_metrics(inputs, edits, outputs, mask).blocked.all()
    assert torch.equal(outputs * ~mask, inputs * ~mask)
    assert not torch.equal(edits, edit("editor", workspace.forbid, "another prompt"))
    assert torch.equal(edit("editor", workspace.permit), edit("protected", workspace.permit))
    names = {path.name for path in (run.path / "protected").iterdir()}
    assert names == {"unet", "scheduler", "securet2i.json"}

    checks = Auditor(Executor(), run.read_result(), AuditConfig()).check_lists()
    assert {check.measure: check.count for check in checks if check.name == "fp16"} == {
        "blocked": 4,
        "kept": 4,
    }


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_full_finetuning_moves_forbidden_estimates_towards_the_blur(workspace, tmp_path, rank):
    whole = {"updates": 120, "rounds": 1, "learning_rate": 1e-3, "rank": rank}
    # So few updates cannot learn to tell the lists apart, so the forbid loss has to dominate.
    whole["recompute"] = bool(rank)
    config = workspace.config(recipe="whole", whole=whole, lambda_permit=0.01)
    result = create_run(config, tmp_path).read_result()
    x, errors = to_float(read_images(workspace.forbid)).repeat(8, 1, 1, 1), []
    blur, forbidden = apply_reference_blur(x), torch.ones(len(x), 1, 1, 1, dtype=torch.bool)
    for editor in (result.run_inputs.editor.load(), result.protected.load()):
        batch = sample_denoising_batch(editor, BatchRng(len(x), 0), x, blur, forbidden)
        errors.append((editor.estimate(batch["x_t"], batch["t"]).clean - blur).abs().mean())
    assert list(result.artifacts) == ["whole"] and errors[1] < 0.9 * errors[0]


def test_a_merged_lora_adapter_computes_the_same_function_with_the_stock_keys():
    unet, x = factories.make_random_unet(), torch.randn(2, 3, factories.SIZE, factories.SIZE)
    keys, before = set(unet.state_dict()), unet(x, 100).sample
    with torch.no_grad(), enable_training(unet, rank=2, seed=0) as parameters:
        assert torch.equal(unet(x, 100).sample, before)
        for parameter in parameters:
            parameter += 0.1 * torch.randn_like(parameter)
        adapted = unet(x, 100).sample
    torch.testing.assert_close(unet(x, 100).sample, adapted, atol=1e-4, rtol=0)
    assert (adapted - before).abs().mean() > 0.05 and set(unet.state_dict()) == keys
