"""Which editors to train, and which rows to run on each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from securet2i_core.config.loader import flatten_dict, load_config, unflatten_dict, validate_config
from securet2i_core.config.schema import Config, merge_dicts
from securet2i_core.editors import PIXEL_EDITORS
from securet2i_core.ops.blur import get_blur_resolution
from securet2i_core.preparation.validation import RunSpec, resolve_config, validate_run
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

ORIGINAL, SECURET2I, SWITCH = "Original", "SecureT2I", "SecureT2I (switch)"
BASELINES = {"retrain": "Retrain", "max": "Max", "noisy": "Noisy", "retain": "Retain"}
FILTERS = ("gaussian", "box", "motion")


@dataclass(frozen=True)
class Study:
    """One editor, for one prompt on one data set."""

    dataset: str
    run_spec: RunSpec
    rows: dict[str, dict[str, Any] | None]
    """Each row's changes to the config. None is the unprotected editor."""


def load_comparison(name: str, overrides: Sequence[str] = ()) -> list[Study]:
    """Reads every list now, so that a bad file stops the comparison before any training."""
    first = load_config(name, overrides)
    configs = {name: first} | {other: load_config(other) for other in first.compare.also}
    return [
        study
        for key, config in configs.items()
        for study in _plan_studies(_get_dataset_label(key), config)
    ]


def _get_dataset_label(name: str) -> str:
    path = PurePath(name)
    return storage.resolve_path(name).parent.name if path.stem == "config" else path.stem


def _plan_studies(dataset: str, config: Config) -> Iterator[Study]:
    spec = resolve_config(config)
    config, untrained = spec.config, spec.untrained
    if config.target is None:
        raise UserError(f"editor: the paper's tables are about fixed edits, not {config.editor}")
    plan, prompt = config.compare, (config.source, config.target)
    base = {
        # The published editors, with no reserved channels, and anchors for the gate's row.
        "recipe": "switch" if plan.switch else "paper",
        "switch": {"reserved_share": 0},
        "method": "securet2i",
        "scope": "image",
        "vague": {"kind": "resize", "size": None},
        "held_out": config.held_out or plan.held_out,
        "register": None,
    }
    for editor in plan.editors:
        for source, target in dict.fromkeys([prompt, *plan.prompts]):
            values = config.model_dump()
            if editor != config.editor:
                editor_defaults = flatten_dict(PIXEL_EDITORS[editor].defaults) | flatten_dict(
                    PIXEL_EDITORS[config.editor].defaults
                )
                values = unflatten_dict(
                    {k: v for k, v in flatten_dict(values).items() if k not in editor_defaults}
                )
            if config.from_model and (editor, source, target) != (config.editor, *prompt):
                values |= {"from": None, "backbone": str(untrained.directory)}
            values = merge_dicts(
                values, base | {"editor": editor, "source": source, "target": target}
            )
            run_spec = validate_run(
                validate_config(Config, merge_dicts(values, plan.settings.get(editor, {})))
            )
            yield Study(dataset, run_spec, _plan_rows(run_spec, ablate=editor == plan.editors[0]))


def _plan_rows(run_spec: RunSpec, ablate: bool) -> dict[str, dict[str, Any] | None]:
    plan = run_spec.config.compare
    rows: dict[str, dict[str, Any] | None] = {ORIGINAL: None}
    rows |= {BASELINES[method]: {"recipe": "paper", "method": method} for method in plan.baselines}
    rows[SECURET2I] = {"recipe": "paper"}
    if plan.switch:
        rows[SWITCH] = {"recipe": "switch"}
    if ablate and plan.vague_targets:
        resolution = get_blur_resolution(run_spec.dataset.inputs.shape[-1])
        for size in (resolution // 2, resolution * 2):
            rows[f"{size}x{size}"] = {"recipe": "paper", "vague": {"size": size}}
        for kind in FILTERS:
            rows[kind.title()] = {"recipe": "paper", "vague": {"kind": kind, "size": plan.kernel}}
    return rows
