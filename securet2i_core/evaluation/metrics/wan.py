"""WAN and WAN* (Eqs. 2 and 3). Each score is scaled to 0..1 over the rows compared, so a row's
WAN means something only beside the others."""

import numpy as np
from numpy.typing import ArrayLike


def compute_wan(fid: ArrayLike, inception: ArrayLike, clip: ArrayLike) -> np.ndarray:
    return (-_normalize(fid) + _normalize(inception) + _normalize(clip)) / 3


def compute_wan_star(fid: ArrayLike, inception: ArrayLike, clip: ArrayLike) -> np.ndarray:
    return (-_normalize(fid) + _normalize(inception) - _normalize(clip)) / 3


def _normalize(scores: ArrayLike) -> np.ndarray:
    values = np.asarray(scores, dtype=float)
    return (values - values.min()) / (np.ptp(values) or 1)
