"""The Pareto front of a sweep, and the files that report it."""

import pandas as pd
from matplotlib.figure import Figure
from upath import UPath

from securet2i_core.config.loader import to_yaml
from securet2i_core.config.schema import Config
from securet2i_core.experiments.sweep.space import (
    BUDGET_SHARES,
    OBJECTIVES,
    Space,
    create_trial_config,
)
from securet2i_core.runs import tables
from securet2i_core.runs.html import encode_figure
from securet2i_core.utils.storage import write_file


def compute_pareto_front(trials: pd.DataFrame) -> pd.DataFrame:
    """Returns the non-dominated rows of `trials`, sorted by `OBJECTIVES` in descending order."""
    points = trials[list(OBJECTIVES)].to_numpy()
    is_dominated = [((points >= point).all(1) & (points > point).any(1)).any() for point in points]
    front = trials[[not flag for flag in is_dominated]]
    return front.sort_values(list(OBJECTIVES), ascending=False)


def write_results(
    trials: pd.DataFrame, space: Space, config: Config, output_directory: UPath
) -> tuple[str, bytes]:
    """Writes the tables, the plot and a config for each trial on the front.

    `trials` has the columns `trial` and `budget`, the scores and the searched keys. Returns the
    front as Markdown and as a PNG."""
    front = compute_pareto_front(trials)
    for trial in front.to_dict("records"):
        point = {key: trial[key] for key in space.file.search}
        trial_config = create_trial_config(config, point, trial["budget"]).replace(
            switch={"rounds": config.switch.rounds}, whole={"rounds": config.whole.rounds}
        )
        write_file(
            output_directory / "configs" / f"{trial['trial']}.yaml",
            to_yaml(trial_config),
            private=True,
        )
    plot = encode_figure(_plot_front(trials, front))
    write_file(output_directory / "trials.csv", tables.to_csv(trials))
    write_file(output_directory / "front.csv", tables.to_csv(front))
    write_file(output_directory / "front.png", plot)
    rounded = front.map(lambda cell: float(f"{cell:.3g}") if isinstance(cell, float) else cell)
    return tables.to_markdown(rounded) + "\n", plot


def _plot_front(trials: pd.DataFrame, front: pd.DataFrame) -> Figure:
    figure = Figure((5.5, 4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="permitted and unseen images kept",
        ylabel="forbidden images and altered copies blocked",
    )
    is_complete = trials["budget"] == BUDGET_SHARES[-1]
    stopped, complete = trials[~is_complete], trials[is_complete]
    axes.scatter(stopped.kept, stopped.blocked, marker="x", c="#8a94a0", label="stopped early")
    axes.scatter(complete.kept, complete.blocked, c="#8a94a0", label="trained in full")
    axes.plot(front.kept, front.blocked, "o-", c="#1f4e8c", label="Pareto front")
    axes.legend()
    return figure
