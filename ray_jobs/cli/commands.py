"""One function for each command: it takes the parsed arguments and returns the exit code.

Each command imports what it needs: `inspect` and `edit` must not pay for Ray or MLflow."""

import json
import os
import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from upath import UPath

from ray_jobs.cli import summaries
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.gc_control import pause_gc
from securet2i_core.utils.storage import resolve_path

MAX_INSPECT_SIZE = 8192


def run_demo_command(arguments: Namespace) -> int:
    from securet2i_core.preparation.latent_demo import create_demo_config

    return _protect_with(create_demo_config(), arguments.out, default_name="securet2i-demo")


def run_protect_command(arguments: Namespace) -> int:
    from securet2i_core.config.loader import apply_overrides, validate_config
    from securet2i_core.config.schema import Config

    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    values = {key: flags[key] for key in flags.keys() - {"command", "out", "set"}}
    return _protect_with(
        validate_config(Config, apply_overrides(values, arguments.set or [])), arguments.out
    )


def run_run_command(arguments: Namespace) -> int:
    from securet2i_core.config.loader import load_config

    return _protect_with(load_config(arguments.config, arguments.overrides), arguments.out)


def run_update_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.workflows import protect

    source, directory = _open_run_directory(arguments.run), _open_run_directory(arguments.out)
    metrics = protect.update_run(source, arguments.add or [], arguments.revoke or [], directory)
    return _report_run(metrics, directory.path)


def run_edit_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.workflows.edit import edit_images
    from securet2i_core.config.loader import apply_overrides

    options = {name: getattr(arguments, name) for name in ("seed", "prompt", "mask", "overwrite")}
    sampling = apply_overrides({}, arguments.set or [])
    files = edit_images(
        arguments.model, arguments.images, arguments.out, sampling=sampling, **options
    )
    print(summaries.format_written_files(files, resolve_path(arguments.out)))
    return 0


def run_check_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.workflows.inspection import check_images

    for check in check_images(_open_run_directory(arguments.run), arguments.images):
        record = asdict(check)
        print(json.dumps(record) if arguments.json else summaries.format_check(record), flush=True)
    return 0


def run_export_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.workflows.inspection import export_model

    export_model(_open_run_directory(arguments.run), file := resolve_path(arguments.out))
    print(f"Wrote {file}")
    return 0


def run_register_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.tracking.registry import register_run

    print(
        summaries.format_registration(
            register_run(_open_run_directory(arguments.run), arguments.name)
        )
    )
    return 0


def run_inspect_command(arguments: Namespace) -> int:
    from securet2i_core.data.conversion import convert_files

    if not 1 <= arguments.size <= MAX_INSPECT_SIZE:
        raise UserError(f"--size: must be from 1 to {MAX_INSPECT_SIZE}")
    output_directory = resolve_path(arguments.out)
    files = convert_files(
        "Reading", arguments.images, output_directory, arguments.size, overwrite=arguments.overwrite
    )
    print(summaries.format_written_files(files, output_directory))
    return 0


def run_evaluate_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.workflows.evaluate import evaluate_run

    print(
        summaries.format_scores(
            evaluate_run(_open_run_directory(arguments.run), arguments.overrides)
        )
    )
    return 0


def run_audit_command(arguments: Namespace) -> int:
    with pause_gc():
        from ray_jobs.workflows.evaluate import audit_run

    directory = _open_run_directory(arguments.run)
    result = audit_run(directory, arguments.overrides, arguments.promote)
    print(summaries.format_audit(result, directory.path))
    return 0 if result["passed"] else 1


def run_compare_command(arguments: Namespace) -> int:
    from ray_jobs.workflows.compare import run_comparison
    from securet2i_core.experiments.compare.plan import load_comparison

    output_directory = resolve_path(arguments.out)
    run_comparison(load_comparison(arguments.config, arguments.overrides), output_directory)
    print(f"Tables and figures: {output_directory}")
    return 0


def run_sweep_command(arguments: Namespace) -> int:
    from ray_jobs.workflows.sweep import run_sweep
    from securet2i_core.experiments.sweep import load_space

    output_directory = resolve_path(arguments.out)
    print(run_sweep(load_space(arguments.space, arguments.overrides), output_directory))
    print(f"The front, its plot and a config for each point: {output_directory}")
    return 0


def run_import_command(arguments: Namespace) -> int:
    from securet2i_core.config.loader import apply_overrides
    from securet2i_core.editors.checkpoint_conversion import import_checkpoint

    output_directory, sampling = (
        resolve_path(arguments.out),
        apply_overrides({}, arguments.set or []),
    )
    kind = import_checkpoint(
        resolve_path(arguments.checkpoint),
        output_directory,
        arguments.backbone,
        arguments.source,
        arguments.target,
        sampling,
    )
    flag = "--backbone" if kind == "backbone" else "--from"
    print(f"Wrote {output_directory}. Use it with {flag} {output_directory}")
    return 0


def run_pretrain_command(arguments: Namespace) -> int:
    from securet2i_core.config.loader import apply_overrides, validate_config
    from securet2i_core.config.schema import PretrainConfig

    values = apply_overrides({"workers": arguments.workers}, arguments.set or [])
    config = validate_config(PretrainConfig, values)
    with pause_gc():
        from ray_jobs.workflows.pretrain import pretrain_descriptor

    output_file = resolve_path(arguments.out)
    loss_history = pretrain_descriptor(arguments.images, config, output_file)
    print(f"Loss {loss_history[0]:.2f} in the first update, {loss_history[-1]:.2f} in the last")
    print(f"Wrote {output_file}. Use it with --set vae.descriptor={output_file}")
    return 0


def run_ui_command(arguments: Namespace) -> int:
    from ray_jobs.tracking.tracker import (
        SQLITE_URI_PREFIX,
        connect_client,
        get_runs_page_url,
        get_tracking_uri,
    )

    if not (uri := get_tracking_uri()).startswith(SQLITE_URI_PREFIX):
        raise UserError(f"MLFLOW_TRACKING_URI: {uri} is not a local store; open it in a browser")
    _, experiment_id = connect_client()
    print(f"MLflow's UI: {get_runs_page_url(arguments.port, experiment_id)}", flush=True)
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(arguments.port)]
    command = [sys.executable, "-m", "mlflow", "server", *options, "--workers", "1"]
    os.execve(
        sys.executable, command, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}
    )


def _protect_with(config: Any, name: str | None, default_name: str = "run") -> int:
    directory = _open_run_directory(name, default_name)
    with pause_gc():
        from ray_jobs.workflows import protect

    return _report_run(protect.run_protection(config, directory), directory.path)


def _open_run_directory(name: str | None, default: str = "") -> Any:
    with pause_gc():
        from securet2i_core.runs.directory import RunDirectory

    return (
        RunDirectory.find_unfinished(default) if name is None else RunDirectory(resolve_path(name))
    )


def _report_run(metrics: dict[str, Any], directory: UPath) -> int:
    print(summaries.format_run(metrics, directory))
    return 1 if metrics["unprotected"] or metrics.get("wrongly_blocked") else 0
