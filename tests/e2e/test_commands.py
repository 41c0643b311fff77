"""The command line end to end, on a tiny model, with real Ray and real MLflow."""

import hashlib
import json
import shutil
from contextlib import suppress

import factories
import mlflow
import numpy as np
import psutil
import pytest
import torch
from diffusers import UNet2DModel
from filelock import FileLock
from helpers import (
    PROGRAM,
    find_free_port,
    in_process,
    load_unet_weights,
    read_images,
    read_metrics,
    run_cli,
    run_in_background,
)

import securet2i
from ray_jobs.tracking.tracker import connect_client
from securet2i_core.ops.image_metrics import compute_image_metrics

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.fixture(scope="module")
def run(workspace, shared_ray):
    assert (
        run_cli("run", workspace.config_file, "register=tiny", "--out", workspace.root / "run") == 0
    )
    return workspace.root / "run"


def edit_images(model, images, output_directory, *options):
    assert run_cli("edit", model, images, "--out", output_directory, *options) == 0
    return read_images(output_directory)


def test_forbidden_images_are_blurred_and_permitted_ones_kept(run, workspace, tmp_path):
    for images, measure in ((workspace.forbid, "blocked"), (workspace.permit, "kept")):
        edits, outputs = (
            edit_images(run / m, images, tmp_path / m / measure, "--seed", 5)
            for m in ("editor", "protected")
        )
        assert getattr(compute_image_metrics(read_images(images), edits, outputs), measure).all()
    metrics = read_metrics(run)
    assert (
        metrics["forbid"] == {"n": 4, "blocked": 4, "leaked": 0} and metrics["permit"]["kept"] == 4
    )
    assert metrics["lineage"]["added"] == 4 and metrics["lineage"]["parent"] is None


def test_the_protected_model_is_plain_diffusers_and_names_nothing(run, workspace):
    unet = UNet2DModel.from_pretrained(run / "protected" / "unet")
    shapes = {name: tensor.shape for name, tensor in unet.state_dict().items()}
    assert shapes == {
        name: tensor.shape for name, tensor in load_unet_weights(run / "editor").items()
    }
    files = [file for file in (run / "protected").rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    everything = b"".join(file.read_bytes() for file in files)
    secrets = [
        str(workspace.root),
        *(e["hash"] for e in json.loads((run / "manifest.json").read_text())["images"]),
    ]
    assert not any(secret.encode() in everything for secret in secrets)


def test_the_report_is_self_contained_and_escapes_text(run):
    page = (run / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3 * 12 + 1
    assert "a &lt;b&gt;sketch" in page and "<b>sketch" not in page


def test_mlflow_has_the_run_but_no_pixels_and_no_unprotected_editor(run, private_stores):
    client, _ = connect_client()
    logged = client.get_run(read_metrics(run)["mlflow"]["run_id"])
    assert logged.info.status == "FINISHED" and logged.data.params["recipe"] == "switch"
    assert logged.data.metrics["forbid.blocked"] == 4
    assert len(client.get_metric_history(logged.info.run_id, "loss.teach")) > 1

    def hash_weights(directory):
        return {hashlib.sha256(f.read_bytes()).digest() for f in directory.rglob("*.safetensors")}

    store = private_stores / "mlflow" / "mlflow-artifacts"
    assert hash_weights(run / "protected") <= hash_weights(store)
    assert not hash_weights(store) & (
        hash_weights(run / "editor" / "unet") | hash_weights(run / "state")
    )
    assert not [
        f for f in store.rglob("*") if f.suffix in (".png", ".pkl") or f.name == "report.html"
    ]


def test_ray_listens_on_loopback_only(run):
    sockets = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            sockets += [s for s in process.net_connections() if s.status == "LISTEN"]
    assert sockets and {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_the_saved_config_repeats_the_run_from_python_too(run, workspace, tmp_path):
    again = securet2i.protect(
        tmp_path / "again", run / "config.yaml", forbid=workspace.forbid, register=None
    )
    assert again["weights"] == read_metrics(run)["weights"]
    written = securet2i.edit(tmp_path / "again" / "protected", workspace.permit, tmp_path / "a")
    assert written == sorted(map(str, (tmp_path / "a").iterdir()))
    expected = edit_images(run / "protected", workspace.permit, tmp_path / "b")
    assert torch.equal(read_images(tmp_path / "a"), expected)


@pytest.mark.slow
def test_an_audit_finds_swapped_weights_and_counts_altered_copies(run, tmp_path):
    assert run_cli("audit", run, "seed=1") == 2
    swapped = shutil.copytree(run, tmp_path / "swapped")
    shutil.copytree(run / "editor", swapped / "protected", dirs_exist_ok=True)
    with in_process():
        assert run_cli("audit", swapped, "audit.limit_images=0") == 1
    assert not any(check["count"] for check in read_blocked_checks(swapped).values())
    assert not connect_client()[0].get_registered_model("tiny").aliases

    intact = shutil.copytree(run, tmp_path / "intact")
    result = securet2i.audit(intact)
    checks = read_blocked_checks(intact)
    assert all(checks[name]["count"] == 4 for name in ("forbidden files", "JPEG 90", "crop 90%"))
    assert checks["fp16"]["count"] == 4 and checks["off-center square"]["count"] >= 2
    assert len({check["group"] for check in result["checks"]}) == 5
    assert checks["JPEG 90"]["held_out"] and not checks["crop 90%"]["held_out"]


def read_blocked_checks(run):
    checks = json.loads((run / "audit.json").read_text())["checks"]
    return {check["name"]: check for check in checks if check["measure"] == "blocked"}


def test_a_registered_model_gives_the_same_pixels(run, workspace, tmp_path):
    expected, uri = (
        edit_images(run / "protected", workspace.forbid, tmp_path / "a"),
        "models:/tiny/1",
    )
    assert torch.equal(edit_images(uri, workspace.forbid, tmp_path / "b"), expected)
    images, expected = (
        x.permute(0, 2, 3, 1).numpy() for x in (read_images(workspace.forbid), expected)
    )
    assert np.array_equal(mlflow.pyfunc.load_model(uri).predict(images), expected)


def test_check_names_the_matching_entry_and_export_is_refused(run, workspace, tmp_path):
    checks = securet2i.check(run, [workspace.forbid, workspace.permit])
    assert [check["blocked"] for check in checks] == [True] * 4 + [False] * 4
    assert [check["match"] for check in checks] == [c["path"] for c in checks[:4]] + [None] * 4
    with pytest.raises(securet2i.UserError, match="only a VAE"):
        securet2i.export(run, tmp_path / "model.safetensors")


def test_evaluate_adds_scores(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    assert run_cli("evaluate", run) == 0
    scores = read_metrics(run)["scores"]
    assert scores["extractor"] == "timm/resnet18.a1_in1k"
    assert scores["sets"]["permit"]["fid"] < scores["sets"]["forbid"]["fid"]
    assert scores["sets"]["permit"]["clip"] > 0.99


@pytest.mark.slow
def test_update_blocks_the_added_frees_the_revoked_and_leaves_the_run_alone(
    run, workspace, tmp_path, capsys
):
    def read_files():
        return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}

    before, added = (
        read_files(),
        factories.save_images(tmp_path / "added", factories.make_images(1, seed=7)),
    )
    assert run_cli("update", run, "--revoke", added, "--out", tmp_path / "no") == 2
    assert "not on this run's forbid list" in capsys.readouterr().err
    assert (
        run_cli(
            "update",
            run,
            "--add",
            added,
            "--revoke",
            workspace.forbid / "forbid0.png",
            "--out",
            tmp_path / "new",
        )
        == 0
    )
    inputs = torch.cat([read_images(added), read_images(workspace.forbid)])
    both = factories.save_images(tmp_path / "both", inputs)
    image_metrics = compute_image_metrics(
        inputs,
        *(edit_images(tmp_path / "new" / m, both, tmp_path / m) for m in ("editor", "protected")),
    )
    assert (
        image_metrics.blocked.tolist() == [True, False, True, True, True] and image_metrics.kept[1]
    )
    assert read_files() == before


@in_process()
def test_a_spent_budget_writes_the_run_names_the_images_and_exits_1(
    run, workspace, tmp_path, capsys
):
    settings = [
        "switch.teach_updates=1",
        "switch.arm_updates=1",
        "switch.rounds=2",
        "anchors.count=8",
        "anchors.unseen=2",
    ]
    settings.append(f"clip_model={workspace.values['clip_model']}")
    lists = ["--forbid", workspace.forbid, "--permit", workspace.permit]
    assert (
        run_cli(
            "protect", *lists, "--from", run / "editor", "--set", *settings, "--out", tmp_path / "r"
        )
        == 1
    )
    metrics = read_metrics(tmp_path / "r")
    assert (
        metrics["rounds"] == 2 and len(metrics["unprotected"]) == 4 - metrics["forbid"]["blocked"]
    )
    assert metrics["unprotected"][0] in capsys.readouterr().out
    assert connect_client()[0].get_run(metrics["mlflow"]["run_id"]).info.status == "FAILED"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workers=10000", "the cluster can have only"),
        ("editor_training.learning_rate=1e30", "lower the learning rate"),
    ],
)
def test_a_failure_gives_one_message_and_leaves_no_run_open(
    workspace, tmp_path, capsys, override, message
):
    assert run_cli("run", workspace.config_file, override, "--out", tmp_path / "r") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "r" / "protected").exists()
    client, experiment = connect_client()
    assert not client.search_runs([experiment], "attributes.status = 'RUNNING'")


def test_a_directory_in_use_is_left_alone(run, workspace, tmp_path, capsys):
    assert run_cli("run", workspace.config_file, "--out", run) == 2
    with FileLock(tmp_path / ".work" / "lock"):
        assert run_cli("run", workspace.config_file, "--out", tmp_path) == 2
    errors = capsys.readouterr().err
    assert "already exists" in errors and "another run" in errors


def test_a_protected_model_is_not_trained_again(run, workspace, tmp_path, capsys):
    start = ["backbone=null", f"from={run / 'protected'}"]
    assert run_cli("run", workspace.config_file, *start, "--out", tmp_path / "r") == 2
    assert "already protected" in capsys.readouterr().err


@pytest.mark.slow
def test_ui_serves_the_local_store(run):
    port, run_id = find_free_port(), read_metrics(run)["mlflow"]["run_id"]
    with run_in_background(*PROGRAM, "ui", "--port", port, port=port):
        client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
        assert client.get_run(run_id).data.metrics["forbid.n"] == 4


def test_damaged_and_newer_models_are_refused(run, workspace, tmp_path, capsys):
    model = shutil.copytree(run / "protected", tmp_path / "model")
    weights = model / "unet" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert run_cli("edit", model, workspace.forbid, "--out", tmp_path / "e") == 2
    (model / "securet2i.json").write_text('{"format_version": 99}')
    assert run_cli("edit", model, workspace.forbid, "--out", tmp_path / "e") == 2
    errors = capsys.readouterr().err
    assert "damaged weights" in errors and "format version 99" in errors
