"""YAML parsing in which the values of text keys stay as they were written."""

from collections.abc import Container
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from securet2i_core.utils.errors import UserError

MAX_NODE_COUNT = 200_000
"""Counted with aliases expanded, since they can make a small file stand for a very large one."""
STRING_TAG = "tag:yaml.org,2002:str"
NULL_TAG = "tag:yaml.org,2002:null"


def parse_yaml(text: str, origin: str, text_keys: Container[str], root_key: str = "") -> Any:
    """Parse YAML 1.2, in which 8e-6 is a number and a repeated key is an error.

    Args:
        origin: The file or argument that `text` came from, for error messages.
        text_keys: Keys whose values, such as `007` or `1.10`, are strings unless they are null.
        root_key: The key of which `text` is the value, if any.
    """
    yaml = YAML(typ="safe", pure=True)
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _tag_text_values(root, root_key, text_keys, origin)
        return yaml.constructor.construct_document(root)
    except (YAMLError, RecursionError, ValueError, TypeError, LookupError, AssertionError) as error:
        hint = "\nIt holds no-break spaces, which YAML does not take as spaces." * ("\xa0" in text)
        hint += "\nIt holds tabs; indent with spaces." * ("\n\t" in text)
        raise UserError(f"{origin}: not valid YAML: {_format_error(error)}{hint}") from None


def _tag_text_values(root: Node, root_key: str, text_keys: Container[str], origin: str) -> None:
    pending, node_count = [(root_key, root)], 1
    while pending:
        key, node = pending.pop()
        children = []
        if isinstance(node, MappingNode):
            children = [(name.value if name.id == "scalar" else "", v) for name, v in node.value]
        elif isinstance(node, SequenceNode):
            children = [(key, child) for child in node.value]
        elif key.rpartition(".")[2] in text_keys and node.tag != NULL_TAG:
            _tag_as_string(node)
        pending += children
        if (node_count := node_count + len(children)) > MAX_NODE_COUNT:
            raise UserError(f"{origin}: more than the limit of {MAX_NODE_COUNT:,} values")


def _tag_as_string(node: Node) -> None:
    # An unknown tag, as in `target: !important sketch`, stays, and is reported as an error.
    if str(node.tag).startswith("tag:yaml.org,2002:"):
        node.tag = STRING_TAG


def _format_error(error: Exception) -> str:
    """Omit the library's excerpt of the line: a URL cut short could not be redacted."""
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        return " ".join(str(error).split())
    description = ", ".join(filter(None, [error.context, error.problem]))
    mark = error.problem_mark
    return f"line {mark.line + 1}, column {mark.column + 1}: {description}"
