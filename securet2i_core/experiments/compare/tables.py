"""The paper's Tables 1 to 6, with the counts from pixels beside its columns."""

from collections.abc import Iterator

import pandas as pd

from securet2i_core.evaluation.metrics.wan import compute_wan, compute_wan_star
from securet2i_core.experiments.compare.plan import BASELINES, ORIGINAL, SECURET2I, SWITCH
from securet2i_core.experiments.compare.rows import Row

EDITOR_TABLES = {"diffusionclip": 2, "asyrp": 3, "effdiff": 4}
METHODS = [*BASELINES.values(), SECURET2I, SWITCH]


def build_tables(rows: list[Row]) -> Iterator[tuple[int, str, pd.DataFrame]]:
    """Yields each table's number, caption and cells. Tables 1, 5 and 6 use the first editor."""
    main_editor = rows[0].labels["editor"]

    def select_rows(editor: str, methods: list[str]) -> list[Row]:
        return [r for r in rows if r.labels["editor"] == editor and r.labels["method"] in methods]

    baselines = select_rows(main_editor, [ORIGINAL, *BASELINES.values()])
    yield (
        1,
        f"Baselines on {main_editor}, with F against the unprotected edit",
        _build_table(baselines, "permit", "forbid_edit"),
    )
    for editor, number in EDITOR_TABLES.items():
        if selected := select_rows(editor, METHODS):
            yield (
                number,
                f"Methods on {editor}, with F against the blur",
                _build_table(selected, "permit", "forbid"),
            )
    if held_out := [
        row for row in select_rows(main_editor, METHODS) if "forbid_held_out" in row.scores
    ]:
        yield (
            5,
            f"Held-out images on {main_editor}",
            _build_table(held_out, "permit_held_out", "forbid_held_out"),
        )
    others = [r.labels["method"] for r in rows if r.labels["method"] not in (ORIGINAL, *METHODS)]
    if others:
        yield (
            6,
            f"Vague targets on {main_editor}",
            _build_table(
                select_rows(main_editor, ["Retrain", SECURET2I, *others]), "permit", "forbid"
            ),
        )


def _build_table(rows: list[Row], permit: str, forbid: str) -> pd.DataFrame:
    """Scores are averaged over prompts, and counts summed. WAN is scaled within a data set."""
    records = [
        {"Data set": row.labels["dataset"], "Method": row.labels["method"]}
        | {
            f"{name.upper()} {suffix}": row.scores[split][name]
            for name in ("fid", "kid", "is", "clip")
            for suffix, split in (("P", permit), ("F", forbid))
        }
        | {name: row.scores[forbid][name] for name in ("blocked", "leaked")}
        | {
            "kept": row.scores[permit]["kept"],
            "F": row.scores[forbid]["n"],
            "P": row.scores[permit]["n"],
        }
        for row in rows
    ]
    groups = pd.DataFrame(records).set_index(["Data set", "Method"]).astype(float)
    grouped = groups.groupby(["Data set", "Method"], sort=False)
    table, totals = grouped.mean().iloc[:, :8].copy(), grouped.sum().astype(int)
    columns = {"WAN P": (compute_wan, "P")}
    columns |= (
        {"WAN F": (compute_wan, "F")}
        if forbid == "forbid_edit"
        else {"WAN* F": (compute_wan_star, "F")}
    )
    for column, (formula, suffix) in columns.items():
        for _, part in table.groupby("Data set", sort=False):
            scores = (part[f"{name} {suffix}"] for name in ("FID", "IS", "CLIP"))
            table.loc[part.index, column] = formula(*scores)
    for name, total in (("blocked", "F"), ("leaked", "F"), ("kept", "P")):
        table[name.title()] = totals[name].astype(str) + " of " + totals[total].astype(str)
    digits = {column: 1 if "FID" in column else 3 if "KID" in column else 2 for column in table}
    return table.round(digits).reset_index()
