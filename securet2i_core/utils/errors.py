"""Exceptions for invalid user input."""

from collections.abc import Sequence

from securet2i_core.utils.redaction import redact

MAX_MESSAGE_COUNT = 20


class UserError(Exception):
    """Invalid input. The command line prints the message, without credentials, and exits 2."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(str(message)))


class DivergedError(UserError):
    """Training gave a loss that is not finite."""


def join_messages(messages: Sequence[str]) -> str:
    """Return the first `MAX_MESSAGE_COUNT` messages, one a line, and the count of the rest."""
    lines = list(messages[:MAX_MESSAGE_COUNT])
    if len(messages) > len(lines):
        lines.append(f"and {len(messages) - len(lines):,} more")
    return "\n".join(lines)
