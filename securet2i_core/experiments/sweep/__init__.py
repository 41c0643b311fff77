"""The parts of a hyperparameter sweep that need no Ray: search space, scoring, Pareto front."""

from securet2i_core.experiments.sweep.front import compute_pareto_front, write_results
from securet2i_core.experiments.sweep.space import (
    BUDGET_SHARES,
    OBJECTIVES,
    Dimension,
    Space,
    create_trial_config,
    load_space,
)
from securet2i_core.experiments.sweep.trial import TrialEvaluator

__all__ = [
    "BUDGET_SHARES",
    "OBJECTIVES",
    "Dimension",
    "Space",
    "TrialEvaluator",
    "compute_pareto_front",
    "create_trial_config",
    "load_space",
    "write_results",
]
