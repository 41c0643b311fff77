"""Removal of credentials from text that is printed, logged or stored."""

import os
import re

REDACTED = "***"
MIN_SECRET_LENGTH = 8
"""Shorter environment values are not searched for, since they match ordinary words."""

# A value ends before whitespace, a quote, or the punctuation of the surrounding sentence.
_VALUE = r"""[^\s"'<>]*[^\s"'<>:,.;)\]}]"""
_SECRET_NAME = r"(?:password|passwd|pwd|secret|token|signature|credential|(?:api|access)[_-]?key)"
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # `user:password@`. An unescaped password may contain `/`, `?`, `#` or `@`.
        r"(://)[^\s/:\[]*:(?:(?!://)\S)*(?=@)",
        # The same with a space in the password, which must not look like a port number.
        r"(://)[^\s/:\[@]*:(?!\d+\b|\s)(?:(?!://)[^\n@])*(?=@)",
        # `token@`
        r"(://)[^\s/]+(?=@)",
        # The query string of a URL, or of a bare request path as HTTP clients report it.
        rf"(https?://[^\s?]*\?){_VALUE}",
        rf"(\?)[\w.%-]+={_VALUE}",
        rf"({_SECRET_NAME}=){_VALUE}",
        rf"""(authorization["']?[:=] ?["']?(?:basic|bearer) ){_VALUE}""",
    )
]
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)


def redact(text: str) -> str:
    """Return `text` with each credential replaced by `***`. The function is idempotent.

    It covers URL user information, query strings, `password=...` and similar pairs,
    `Authorization` headers, and the values of environment variables such as `HF_TOKEN`.
    """
    for secret in _get_environment_secrets():
        text = text.replace(secret, REDACTED)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def _get_environment_secrets() -> list[str]:
    secrets = [
        value
        for name, value in os.environ.copy().items()
        if _SECRET_VARIABLE.search(name)
        and name not in ("PWD", "OLDPWD")
        and len(value) >= MIN_SECRET_LENGTH
    ]
    return sorted(secrets, key=len, reverse=True)
