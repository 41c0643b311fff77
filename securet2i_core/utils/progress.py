"""Progress bars and status messages on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from securet2i_core.utils.redaction import redact


def create_progress_bar(title: str, total: int, items: Iterable[Any] | None = None) -> tqdm:
    """Return a progress bar over `items` that appears after a delay of one second."""
    return tqdm(
        items,
        desc=f"{title:<26}",
        total=total,
        delay=1,
        mininterval=1,
        bar_format="{desc} {percentage:3.0f}% {bar:24} {n}/{total} [{elapsed}<{remaining}]",
    )


def print_message(text: str) -> None:
    """Print `text`, without credentials, above any active progress bar."""
    tqdm.write(redact(text), file=sys.stderr)
