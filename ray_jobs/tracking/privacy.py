"""What may be written to an MLflow store, which other people read."""

import os
from typing import Any

from securet2i_core.config.schema import IMAGE_LIST_KEYS
from securet2i_core.utils.redaction import REDACTED, redact

PRIVATE_KEYS = {*IMAGE_LIST_KEYS, "from", "also", "descriptor"}
"""Config keys, at any depth, whose values are always locations."""
LOCATION_PREFIXES = ("/", "~", "./", "../", "local-dir:", "file:")
PUBLIC_CHECK_FIELDS = {
    "group",
    "name",
    "measure",
    "count",
    "n",
    "interval",
    "threshold",
    "held_out",
    "passed",
}


def redact_locations(value: Any, key: str = "") -> Any:
    """Return config values with each path, URL and credential replaced by `***`.

    `key` is the name or dotted name of `value`. Hub ids, prompts and numbers are kept."""
    if isinstance(value, dict):
        return {name: redact_locations(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_locations(item, key) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    is_private = key.rpartition(".")[2] in PRIVATE_KEYS or _is_location(str(value))
    return REDACTED if is_private else redact(str(value))


def select_public_fields(audit: dict[str, Any]) -> dict[str, Any]:
    """Return an audit result with only its counts, without any per-image field."""
    checks = [
        {name: value for name, value in check.items() if name in PUBLIC_CHECK_FIELDS}
        for check in audit["checks"]
    ]
    return {"passed": audit["passed"], "checks": checks}


def _is_location(text: str) -> bool:
    # A relative path differs from a hub id only in that it exists.
    is_relative_path = ("/" in text or "." in text) and os.path.exists(text)
    return "://" in text or text.startswith(LOCATION_PREFIXES) or is_relative_path
