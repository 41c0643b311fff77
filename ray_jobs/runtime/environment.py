"""Temporary changes to environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def set_environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set each variable that is unset or empty, and unset it on exit."""
    added = {name: value for name, value in defaults.items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
