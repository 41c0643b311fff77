"""Loading, overriding, validating and dumping configs, with errors that name the key."""

import difflib
import io
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from upath import UPath

from securet2i_core.config.schema import IMAGE_LIST_KEYS, Config, merge_dicts
from securet2i_core.config.yaml_parsing import parse_yaml
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.redaction import redact
from securet2i_core.utils.storage import (
    read_text,
    resolve_path,
    resolve_relative_path,
    translate_storage_errors,
)

MAX_CONFIG_BYTES = 2**20
PATH_KEYS = (*IMAGE_LIST_KEYS, "from", "backbone", "vae.descriptor", "compare.also")
"""Keys whose relative paths may start from the config file's directory."""


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Load a config file or a preset, and apply overrides of the form `key.subkey=value`."""
    return validate_config(Config, load_config_values(name, overrides))


def load_config_values(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Like `load_config`, but return the values without validating them."""
    file = find_config_file(name, "securet2i_core.config.presets")
    return apply_overrides(resolve_config_paths(read_yaml(file), file), overrides)


def resolve_config_paths(values: dict[str, Any], file: UPath) -> dict[str, Any]:
    """Return `values`, read from `file`, with the existing paths in `PATH_KEYS` made absolute."""

    def resolve_value(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: resolve_value(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [resolve_value(item, key) for item in value]
        if key not in PATH_KEYS or not isinstance(value, str) or not value or "://" in value:
            return value
        path = resolve_relative_path(file, value)
        return str(path) if path.exists() else value

    return {key: resolve_value(value, key) for key, value in values.items()}


def find_config_file(name: str, package: str) -> UPath:
    """Return the file `name` if it exists, or else the preset of that name in `package`."""
    path = resolve_path(name)
    with translate_storage_errors(path):
        if path.exists() and not path.is_dir():
            return path
    presets = {file.stem: file for file in UPath(str(resources.files(package))).glob("*.yaml")}
    if name not in presets:
        raise UserError(f"{name}: no such file, and not one of {', '.join(sorted(presets))}")
    return presets[name]


def read_yaml(path: UPath) -> dict[str, Any]:
    """Return the mapping in a YAML file."""
    values = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path), _get_text_keys())
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected lines of the form `key: value`")
    return values


def apply_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return `values` with each override of the form `key.subkey=value` applied."""
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"{override}: expected KEY=VALUE")
        # Other values stay text, which the schema converts, so `#` and `:` need no quoting.
        is_list = text.startswith("[") and text.rstrip().endswith("]")
        is_yaml = text in ("", "null") or (is_list and key not in ("source", "target"))
        value = parse_yaml(text, override, _get_text_keys(), key) if is_yaml else text
        values = merge_dicts(values, unflatten_dict({key: value}))
    return values


def unflatten_dict(flat_values: dict[str, Any]) -> dict[str, Any]:
    """Convert `{"a.b": 1}` to `{"a": {"b": 1}}`."""
    values: dict[str, Any] = {}
    for key, value in flat_values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge_dicts(values, value)
    return values


def flatten_dict(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert `{"a": {"b": 1}}` to `{"a.b": 1}`."""
    flat_values: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        flat_values |= flatten_dict(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat_values


def validate_config[Model: BaseModel](model: type[Model], values: dict[str, Any]) -> Model:
    """Return `values` as a `model`, or raise one `UserError` that names each invalid key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = []
        for details in error.errors():
            key = ".".join(map(str, details["loc"]))
            if details["type"] == "extra_forbidden":
                lines.append(f"{key}: unknown key{_suggest_keys(key, model)}")
            else:
                message = details["msg"].removeprefix("Value error, ")
                value = redact(repr(details["input"]))
                lines.append(f"{key}: {message} (got {value:.80})" if key else message)
        raise UserError("\n".join(lines)) from None


def to_yaml(config: BaseModel) -> str:
    """Return `config`, with every default filled in, as YAML."""
    yaml, buffer = YAML(), io.StringIO()
    yaml.width = 2**30
    yaml.dump(config.model_dump(mode="json"), buffer)
    return buffer.getvalue()


def _iterate_fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the type annotation of each field, nested ones included."""
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field.annotation
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _iterate_fields(field.annotation, f"{key}.")


def _contains_type(annotation: Any, *types: type) -> bool:
    return annotation in types or any(_contains_type(item, *types) for item in get_args(annotation))


@cache
def _get_text_keys() -> frozenset[str]:
    """Return the last components of the keys that hold text, and never a number or a boolean."""
    fields = [(key.rpartition(".")[2], annotation) for key, annotation in _iterate_fields(Config)]
    return frozenset(name for name, annotation in fields if _contains_type(annotation, str)) - {
        name for name, annotation in fields if _contains_type(annotation, int, float, bool)
    }


def _suggest_keys(key: str, model: type[BaseModel]) -> str:
    known_keys = [known_key for known_key, _ in _iterate_fields(model)]
    if "." in key and key in known_keys:
        section, _, name = key.partition(".")
        return f"; in a file, write `{name}:` indented under `{section}:`"
    same_name = [name for name in known_keys if name.rpartition(".")[2] == key.rpartition(".")[2]]
    matches = same_name or difflib.get_close_matches(key, known_keys, n=1, cutoff=0.5)
    return f"; did you mean {' or '.join(matches)}?" if matches else ""
