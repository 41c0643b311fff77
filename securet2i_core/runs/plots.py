"""Figures for run reports."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def plot_loss_curves(records: Sequence[dict[str, Any]]) -> Figure:
    """Plots one panel for each job record (`name`, `curve`) that has a loss history.

    Without any, the figure holds only a note."""
    records = [record for record in records if record["curve"]]
    if not records:
        figure = Figure((3, 0.4))
        figure.text(0.5, 0.5, "No loss history", ha="center", va="center")
        return figure
    figure = Figure((3 * len(records), 2.4), layout="constrained")
    panels = figure.subplots(1, len(records), squeeze=False)[0]
    for axes, record in zip(panels, records, strict=True):
        loss_history = np.array(record["curve"])
        window = max(1, len(loss_history) // 25)
        axes.plot(np.arange(len(loss_history)) + 1, loss_history, color="#c7d4e8", linewidth=0.6)
        moving_average = np.convolve(loss_history, np.ones(window) / window, "valid")
        updates = np.arange(len(moving_average)) + (window + 1) / 2
        axes.plot(updates, moving_average, color="#1f4e8c")
        axes.set(title=record["name"], xlabel="update")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("loss")
    return figure
