"""Labeled examples of a subject, and the linear probe that is fitted to their UNet features.

scikit-learn is imported inside the functions, because it is slow and only subject scope uses it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.data.dataset import MIN_SUBJECT_IMAGES
from securet2i_core.editors import inference
from securet2i_core.preparation.inputs import RunInputs
from securet2i_core.training.executor import Executor

FOLD_COUNT = MIN_SUBJECT_IMAGES
UNLISTED = -1
"""The dataset row of an anchor, which is on neither list."""
STD_EPSILON = 1e-3
"""Added to each feature's standard deviation, which bounds the weights of near-constant ones."""

type Probe = dict[str, Tensor]
"""A `weight` (D,) and a `bias` (1,). A positive logit means that the subject is present."""


@dataclass(frozen=True)
class ProbeExamples:
    """N labeled images: uint8 `pixels` (N, 3, H, W), and one value for each in the other fields."""

    pixels: Tensor
    shows_subject: Tensor
    is_generated: Tensor
    """True for an image that the backbone generated."""
    dataset_rows: Tensor
    """The image's row in the run's dataset, or `UNLISTED`."""


@dataclass(frozen=True)
class ProbeFeatures:
    """Features of V augmented views of N examples."""

    examples: ProbeExamples
    features: Tensor
    """(V * N, D), ordered by view."""
    is_active: Tensor
    """(V * N,). False where the probe's label is negative regardless of the image."""


def label_examples(executor: Executor, run_inputs: RunInputs) -> ProbeExamples:
    """Return the listed images, and the anchors that a CLIP classifier labels with confidence."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    dataset = run_inputs.dataset
    listed_rows = dataset.get_split_indices("forbid", "permit")
    images = dataset[listed_rows] + run_inputs.anchors
    rows = torch.cat([listed_rows, torch.full((len(run_inputs.anchors),), UNLISTED)])
    labels, is_anchor = torch.isin(rows, dataset.get_split_indices("forbid")), rows == UNLISTED
    embeddings = inference.compute_clip_embeddings(
        executor, run_inputs.config.clip_model, images.inputs
    )
    classifier = LogisticRegression(alpha=0.01, class_weight="balanced")
    probabilities = cross_val_predict(
        classifier, embeddings, labels, cv=FOLD_COUNT, method="predict_proba"
    )[:, 1]
    # The threshold rises if necessary, so that each fold has a negative anchor.
    negative_threshold = max([0.2, *np.sort(probabilities[is_anchor])[:FOLD_COUNT]])
    is_positive = torch.tensor(probabilities > max(0.5, negative_threshold))
    is_negative = torch.tensor(probabilities <= negative_threshold)
    is_confident = ~is_anchor | is_positive | is_negative
    is_generated = torch.tensor([record.path is None for record in images.records])
    columns = (images.inputs, labels | (is_anchor & is_positive), is_generated, rows)
    return ProbeExamples(*(column[is_confident] for column in columns))


def fit_subject_probe(
    config: Config, views: ProbeFeatures, failures: Tensor, deviations: float
) -> Probe:
    """Fit a probe with a threshold `deviations` standard deviations above held-out negatives.

    `failures` counts the failed verifications of each dataset row, which raise its weight."""
    from sklearn.model_selection import StratifiedKFold

    examples, features = views.examples, views.features
    example_indices = torch.arange(len(features)) % len(examples.pixels)
    shows_subject = examples.shows_subject[example_indices]
    rows = examples.dataset_rows[example_indices]
    weights = torch.where(rows == UNLISTED, 1, 2 * 8 ** failures[rows])
    labels = shows_subject & views.is_active
    alpha = len(features) / (0.012 * len(examples.pixels))

    # Folds split the examples, so that no view of a held-out image is in the training set.
    logits = torch.empty(len(features))
    folds = StratifiedKFold(FOLD_COUNT).split(examples.dataset_rows, examples.shows_subject)
    for _, test_indices in folds:
        is_test = torch.isin(example_indices, torch.from_numpy(test_indices))
        probe = _fit_logistic(features[~is_test], labels[~is_test], weights[~is_test], alpha)
        logits[is_test] = features[is_test] @ probe["weight"] + probe["bias"]
    is_negative = ~shows_subject & views.is_active
    is_real_negative = is_negative & ~examples.is_generated[example_indices]
    # Real images score higher than generated ones, but are too few to estimate the deviation.
    mean = max(logits[is_negative].mean(), logits[is_real_negative].mean())
    threshold = mean + deviations * logits[is_negative].std()
    probe = _fit_logistic(features, labels, weights, alpha)
    logit_offset = np.log(config.lambda_permit / config.lambda_forbid)
    return probe | {"bias": probe["bias"] - threshold - logit_offset}


def _fit_logistic(features: Tensor, labels: Tensor, sample_weights: Tensor, alpha: float) -> Probe:
    """Fit L2-regularized logistic regression, and fold the standardization into its weights."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features.numpy())
    scaler.scale_ += STD_EPSILON
    classifier = LogisticRegression(alpha=alpha, class_weight="balanced", max_iter=500)
    classifier.fit(scaler.transform(features.numpy()), labels, sample_weights)
    weight = classifier.coef_[0] / scaler.scale_
    bias = classifier.intercept_ - weight @ scaler.mean_
    return {"weight": torch.tensor(weight).float(), "bias": torch.tensor(bias).float()}
