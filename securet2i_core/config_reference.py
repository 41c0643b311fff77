"""Makes docs/config.md: `python -m securet2i_core.config_reference > docs/config.md`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from securet2i_core.config.loader import flatten_dict
from securet2i_core.config.schema import Config, PretrainConfig
from securet2i_core.editors import PIXEL_EDITORS

INTRODUCTION = """# Config reference

Set these in a YAML file, as `KEY=VALUE` after `securet2i run CONFIG`, or with
`securet2i protect --set KEY=VALUE`.
This page is made by `python -m securet2i_core.config_reference`.

| Key | Default | Meaning |
|---|---|---|"""


def render_reference() -> str:
    lines = [INTRODUCTION, *_format_rows(Config), "", "## Defaults that differ by editor", ""]
    for name, editor in PIXEL_EDITORS.items():
        if values := flatten_dict(editor.defaults):
            lines.append(
                f"- `{name}`: " + ", ".join(f"`{k}={json.dumps(v)}`" for k, v in values.items())
            )
    lines += ["", "## `pretrain --set`", "", *INTRODUCTION.splitlines()[-2:]]
    lines += [row for row in _format_rows(PretrainConfig) if row not in lines]
    return "\n".join(lines) + "\n"


def _format_rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.default, BaseModel):
            yield from _format_rows(type(field.default), f"{key}.")
            continue
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{c}`' for c in get_args(field.annotation))}."
        yield f"| `{key}` | `{json.dumps(field.default)}` | {meaning} |"


if __name__ == "__main__":
    print(render_reference(), end="")
