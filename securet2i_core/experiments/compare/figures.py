"""The paper's Figure 2 (images side by side) and Figure 3 (t-SNE)."""

import math
from typing import Any

import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torchvision.utils import make_grid

from securet2i_core.experiments.compare.rows import Row

IMAGES_PER_LIST = 4
SPLIT_COLORS = {"forbid": "#b3261e", "permit": "#1f4e8c"}


def plot_image_grid(rows: list[Row]) -> Figure:
    """Plots the inputs, and each row's outputs below them. `rows` are from one study."""
    lines = [
        ("Input", rows[0], "inputs"),
        *((row.labels["method"], row, "outputs") for row in rows),
    ]
    figure = Figure((8, 0.75 * len(lines) + 0.4), layout="constrained")
    for line, (name, row, kind) in zip(figure.subplots(len(lines), 2), lines, strict=True):
        for axes, split in zip(line, SPLIT_COLORS, strict=True):
            strip = make_grid(
                row.tensors[f"{split}.{kind}"][:IMAGES_PER_LIST], padding=1, pad_value=255
            )
            axes.imshow(strip.permute(1, 2, 0), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False, title=split if name == "Input" else "")
        line[0].set_ylabel(name, rotation=0, ha="right", va="center")
    return figure


def plot_tsne(rows: list[Row], seed: int) -> Figure:
    """Plots each method's outputs with the unprotected editor's, which are in the first row."""
    before, *methods = rows
    columns = min(4, len(methods))
    lines = math.ceil(len(methods) / columns)
    figure = Figure((3 * columns, 2.8 * lines + 0.5), layout="constrained")
    for index, after in enumerate(methods, start=1):
        axes = figure.add_subplot(
            lines, columns, index, title=after.labels["method"], xticks=[], yticks=[]
        )
        sets = [
            (split, phase, row)
            for split in SPLIT_COLORS
            for phase, row in (("before", before), ("after", after))
        ]
        features = [row.tensors[f"{split}.features"] for split, _, row in sets]
        points = torch.cat(features).numpy()
        embedded = TSNE(perplexity=min(30, len(points) / 4), random_state=seed).fit_transform(
            points
        )
        for (split, phase, _), part in zip(
            sets, torch.tensor(embedded).split(list(map(len, features))), strict=True
        ):
            style: dict[str, Any] = (
                {"marker": "x", "c": SPLIT_COLORS[split]}
                if phase == "after"
                else {"fc": "none", "ec": SPLIT_COLORS[split]}
            )
            axes.scatter(part[:, 0], part[:, 1], s=26, label=f"{split}, {phase}", **style)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
