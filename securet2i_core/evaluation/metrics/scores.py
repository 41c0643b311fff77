"""FID, KID and IS from features. They are valid for any count of images from two up."""

import torch
from torch import Tensor
from torch_fidelity.metric_isc import KEY_METRIC_ISC_MEAN, isc_features_to_metric
from torch_fidelity.metric_kid import KEY_METRIC_KID_MEAN, kid_features_to_metric

KID_SUBSET = 1000
KID_SUBSETS = 100
IS_SPLITS = 10
IS_MIN_SPLIT_SIZE = 500


def compute_fid(a: Tensor, b: Tensor) -> float:
    """Returns the Frechet distance of two (count, width) feature sets, by singular values."""
    a, b = a.double(), b.double()
    roots = [_compute_covariance_root(features) for features in (a, b)]
    shift = (a.mean(0) - b.mean(0)).square().sum()
    trace_sum = sum(root.square().sum() for root in roots)
    cross_trace = torch.linalg.svdvals(roots[0] @ roots[1].T).sum()
    return max(0.0, float(shift + trace_sum - 2 * cross_trace))


def compute_kid(a: Tensor, b: Tensor) -> float:
    """Returns the unbiased KID of two (count, width) feature sets. It can be negative."""
    size = min(len(a), len(b), KID_SUBSET)
    subsets = 1 if len(a) == len(b) == size else KID_SUBSETS
    result = kid_features_to_metric(
        a.double(), b.double(), kid_subset_size=size, kid_subsets=subsets, verbose=False
    )
    return float(result[KEY_METRIC_KID_MEAN])


def compute_inception_score(logits: Tensor) -> float:
    """Returns the IS of (count, classes) logits. Small sets are not split, which would cap it."""
    splits = min(IS_SPLITS, max(1, len(logits) // IS_MIN_SPLIT_SIZE))
    return float(isc_features_to_metric(logits, splits=splits)[KEY_METRIC_ISC_MEAN])


def _compute_covariance_root(features: Tensor) -> Tensor:
    """Returns R with R.T @ R equal to the covariance, and no more rows than columns."""
    centered = (features - features.mean(0)) / (len(features) - 1) ** 0.5
    return torch.linalg.qr(centered, mode="r").R if len(centered) > centered.shape[1] else centered
