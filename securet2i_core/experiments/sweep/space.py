"""A sweep's search space, and the config of each trial."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from securet2i_core.config.loader import (
    apply_overrides,
    find_config_file,
    flatten_dict,
    load_config_values,
    read_yaml,
    resolve_config_paths,
    unflatten_dict,
    validate_config,
)
from securet2i_core.config.schema import Config, ConfigModel, PositiveCount, merge_dicts
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import resolve_relative_path

OBJECTIVES = ("blocked", "kept")
BUDGET_SHARES = (0.25, 1.0)
"""The fraction of the configured updates that a trial trains for at each ASHA rung."""
SEARCHABLE_PREFIXES = (
    "lambda_",
    "vague.",
    "paper.",
    "whole.",
    "switch.learning_rate",
    "switch.teach_",
    "switch.arm_",
    "vae.false_match_rate",
    "vae.learning_rate",
    "vae.forbid_updates",
)
"""Config keys that do not affect the run inputs, which all trials share."""


class Dimension(ConfigModel):
    """The distribution of one config key."""

    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    choice: list[int | float | str | None] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _check_distribution(self) -> Self:
        if len(given := self.model_dump(exclude_none=True)) != 1:
            raise ValueError(f"expected one of uniform, loguniform and choice; got {list(given)}")
        low, high = self.uniform or self.loguniform or (1, 2)
        if low >= high or (self.loguniform and low <= 0):
            raise ValueError(
                f"expected low < high, and low > 0 for loguniform; got {low=}, {high=}"
            )
        return self


class SpaceFile(ConfigModel):
    base: str = "cifar"
    config: dict[str, Any] = Field(default_factory=dict)
    trials: PositiveCount = 16
    concurrent: PositiveCount = 1
    search: dict[str, Dimension] = Field(min_length=1)


@dataclass(frozen=True)
class Space:
    file: SpaceFile
    config: Config
    integer_keys: frozenset[str]
    """The searched keys whose config field is an integer. Their ranges are sampled as such."""


def load_space(name: str, overrides: Sequence[str] = ()) -> Space:
    """Loads and validates a space. An override sets a `SpaceFile` field, or else a config key."""
    path = find_config_file(name, "tune_spaces")
    space_overrides = [o for o in overrides if o.partition("=")[0] in SpaceFile.model_fields]
    file = validate_config(SpaceFile, apply_overrides(read_yaml(path), space_overrides))
    base = resolve_relative_path(path, file.base)
    values = load_config_values(str(base) if base.is_file() else file.base)
    values = merge_dicts(values, resolve_config_paths(file.config, path))
    values = apply_overrides(values, [o for o in overrides if o not in space_overrides])
    integer_keys = set()
    for key, dimension in file.search.items():
        for value in dimension.uniform or dimension.loguniform or dimension.choice or ():
            config = validate_config(Config, merge_dicts(values, unflatten_dict({key: value})))
            if type(flatten_dict(config.model_dump()).get(key)) is int:
                integer_keys.add(key)
        if not key.startswith(SEARCHABLE_PREFIXES):
            raise UserError(
                f"search: {key} would change the editor or the images, which trials share"
            )
    return Space(file, validate_config(Config, values), frozenset(integer_keys))


def create_trial_config(config: Config, point: dict[str, Any], budget_share: float) -> Config:
    """Applies `point`, and limits training to one round of `budget_share` of the updates."""
    config = config.replace(**unflatten_dict(point))

    def scale(count: int) -> int:
        return max(1, round(count * budget_share))

    return config.replace(
        switch={"teach_updates": scale(config.switch.teach_updates), "rounds": 1},
        whole={"updates": scale(config.whole.updates), "rounds": 1},
        vae={"forbid_updates": scale(config.vae.forbid_updates)},
        paper={"epochs": scale(config.paper.epochs)},
    )
