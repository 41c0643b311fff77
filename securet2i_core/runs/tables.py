"""Tables as CSV, Markdown and LaTeX, in which the user's text stays text."""

import re
from collections.abc import Callable

import pandas as pd


def to_csv(table: pd.DataFrame) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    escaped = _map_strings(
        table, lambda text: "'" + text if re.match(r"[=+\-@\t\r]", text) else text
    )
    return str(escaped.to_csv(index=False))


def to_markdown(table: pd.DataFrame) -> str:
    escaped = _map_strings(
        table, lambda text: re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(text.split()))
    )
    return str(escaped.astype(object).fillna("-").to_markdown(index=False, disable_numparse=True))


def to_latex(table: pd.DataFrame, caption: str) -> str:
    """Returns a booktabs table, with the cells and `caption` escaped."""
    caption_style = (
        pd.DataFrame([[caption]]).style.format(escape="latex").hide().hide(axis="columns")
    )
    style = table.style.hide().format(str, na_rep="-", escape="latex")
    style = style.format_index(escape="latex", axis="columns")
    return str(style.to_latex(hrules=True, caption=caption_style.to_string().strip()))


def _map_strings(table: pd.DataFrame, function: Callable[[str], str]) -> pd.DataFrame:
    return table.astype(object).map(lambda cell: function(cell) if isinstance(cell, str) else cell)
