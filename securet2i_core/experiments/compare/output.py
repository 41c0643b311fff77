"""Writing a comparison's tables and figures."""

import re
from itertools import groupby

from upath import UPath

from securet2i_core.experiments.compare import figures
from securet2i_core.experiments.compare.rows import Row
from securet2i_core.experiments.compare.tables import build_tables
from securet2i_core.runs.html import encode_figure
from securet2i_core.runs.tables import to_csv, to_latex, to_markdown
from securet2i_core.utils.storage import write_file


def write_comparison(rows: list[Row], output_directory: UPath, seed: int) -> str:
    """Writes the tables and figures, and returns all the tables as Markdown."""
    pages = []
    for number, caption, table in build_tables(rows):
        caption = f"{caption}. Features: {rows[0].labels['extractor']}."
        pages.append(f"**Table {number}.** {caption}\n\n{to_markdown(table)}\n")
        write_file(output_directory / f"table{number}.md", pages[-1])
        write_file(
            output_directory / f"table{number}.csv",
            to_csv(table.assign(Features=rows[0].labels["extractor"])),
        )
        write_file(output_directory / f"table{number}.tex", to_latex(table, caption))
    for (dataset, editor), group in groupby(
        rows, lambda r: (r.labels["dataset"], r.labels["editor"])
    ):
        editor_rows = list(group)
        study = [
            row for row in editor_rows if row.labels["prompt"] == editor_rows[0].labels["prompt"]
        ]
        name = re.sub(r"\W+", "_", dataset) + f"-{editor}.png"
        write_file(
            output_directory / f"images-{name}",
            encode_figure(figures.plot_image_grid(study)),
            private=True,
        )
        write_file(output_directory / f"tsne-{name}", encode_figure(figures.plot_tsne(study, seed)))
    return "\n".join(pages)
