"""SecureT2I from Python. Each function does what the command of its name does.

Nothing else is imported until a function needs it, so `edit` on a directory loads neither Ray nor
MLflow, and a logged model can bring its own copy of `securet2i_core`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import ray_jobs  # noqa: F401  Ray and MLflow read the settings that it makes.

if TYPE_CHECKING:
    from securet2i_core.runs.directory import RunDirectory
    from securet2i_core.utils.errors import UserError

__all__ = ["UserError", "audit", "check", "edit", "export", "protect", "update"]

type Location = str | os.PathLike[str]
"""A path, or a URL such as `s3://bucket/run`."""
type Images = Location | Sequence[Location]
"""One or several images, directories or lists of paths."""


def protect(out: Location, config: Location | None = None, **values: Any) -> dict[str, Any]:
    """Protect an editor, write the run directory `out` and return its metrics.

    `config` is a file or a preset. `values` are config keys, with a dict for a section and
    `from_model` for `from`. Check the result's `unprotected`: it names any forbidden image that
    is not blocked."""
    workflow = _import_workflow("protect")
    from securet2i_core.config.loader import load_config_values, validate_config
    from securet2i_core.config.schema import Config, merge_dicts

    if "from_model" in values:
        values["from"] = values.pop("from_model")
    base = load_config_values(str(config)) if config else {}
    return workflow.run_protection(
        validate_config(Config, merge_dicts(base, values)), _open_run(out)
    )


def update(run: Location, out: Location, add: Images = (), revoke: Images = ()) -> dict[str, Any]:
    """Write `run` with a changed forbid list to `out`, and return the new metrics."""
    sources = _list_sources(add), _list_sources(revoke)
    return _import_workflow("protect").update_run(_open_run(run), *sources, _open_run(out))


def edit(
    model: Location,
    images: Images,
    out: Location,
    seed: int = 0,
    prompt: str | None = None,
    mask: Location | None = None,
    sampling: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Edit `images`, and return the PNG files written to `out`, in order.

    `model` is a model directory or a `models:/` URI. `sampling` changes its stored settings."""
    options = seed, prompt, mask and str(mask), sampling or {}, overwrite
    return _import_workflow("edit").edit_images(
        str(model), _list_sources(images), str(out), *options
    )


def check(run: Location, images: Images) -> list[dict[str, Any]]:
    """Return each image's `path`, whether it is `blocked`, its `score`, and the `match` and `id`
    of the forbidden image that it matches."""
    checks = _import_workflow("inspection").check_images(_open_run(run), _list_sources(images))
    return list(map(asdict, checks))


def audit(run: Location, promote: bool = False, **settings: float) -> dict[str, Any]:
    """Audit a run, and return `passed` and the `checks`. `settings` are `audit` keys."""
    overrides = [f"audit.{key}={value}" for key, value in settings.items()]
    return _import_workflow("evaluate").audit_run(_open_run(run), overrides, promote)


def export(run: Location, out: Location) -> None:
    """Write a run's protected VAE to `out`, a `.safetensors` file in the original layout."""
    from securet2i_core.utils.storage import resolve_path

    _import_workflow("inspection").export_model(_open_run(run), resolve_path(str(out)))


def __getattr__(name: str) -> Any:
    if name == "UserError":
        return import_module("securet2i_core.utils.errors").UserError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _import_workflow(name: str) -> ModuleType:
    from securet2i_core.utils.gc_control import pause_gc

    with pause_gc():
        return import_module(f"ray_jobs.workflows.{name}")


def _open_run(location: Location) -> RunDirectory:
    from securet2i_core.runs.directory import RunDirectory
    from securet2i_core.utils.storage import resolve_path

    return RunDirectory(resolve_path(str(location)))


def _list_sources(images: Images) -> list[str]:
    return [str(images)] if isinstance(images, str | os.PathLike) else list(map(str, images))
