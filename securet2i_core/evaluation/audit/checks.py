"""One check of an audit: a count, its confidence interval, and its worst cases."""

from dataclasses import dataclass, field
from typing import Any, Literal

from scipy.stats import binomtest
from torch import Tensor

from securet2i_core.data.dataset import ImageDataset
from securet2i_core.ops.image_metrics import compute_image_metrics
from securet2i_core.runs.report import compute_severity_keys, describe_image

AUDIT_SEED_OFFSET = 2_000_000
"""Added to the seed of a run, so that an audit samples other values than its training did."""
CASES_SHOWN = 4

Measure = Literal["blocked", "leaked", "kept", "matched", "agreed"]


@dataclass(frozen=True)
class Check:
    group: str
    name: str
    measure: Measure
    count: int
    n: int
    threshold: float | None
    """The minimum fraction, or for `leaked` the maximum. None if the check only reports."""
    held_out: bool = False
    cases: list[dict[str, Any]] = field(default_factory=list)
    """The worst of the images that failed."""

    @property
    def passed(self) -> bool | None:
        if self.threshold is None:
            return None
        fraction = self.count / self.n
        return (
            fraction <= self.threshold if self.measure == "leaked" else fraction >= self.threshold
        )

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval."""
        low, high = binomtest(self.count, self.n).proportion_ci(method="wilson")
        return round(float(low), 4), round(float(high), 4)

    def to_record(self) -> dict[str, Any]:
        names = [
            "group",
            "name",
            "measure",
            "count",
            "n",
            "interval",
            "threshold",
            "held_out",
            "passed",
        ]
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Trial:
    """Input images, with the unprotected editor's `edits` and the protected one's `outputs`."""

    images: ImageDataset
    edits: Tensor
    outputs: Tensor
    masks: Tensor | None

    def __getitem__(self, rows: slice) -> Trial:
        masks = None if self.masks is None else self.masks[rows]
        return Trial(self.images[rows], self.edits[rows], self.outputs[rows], masks)

    def check(
        self,
        group: str,
        name: str,
        measure: Measure,
        threshold: float | None,
        held_out: bool = False,
    ) -> Check:
        inputs, forbidden = self.images.inputs, measure != "kept"
        image_metrics = compute_image_metrics(inputs, self.edits, self.outputs, self.masks)
        has_passed = image_metrics.blocked if forbidden else image_metrics.kept
        order = compute_severity_keys(image_metrics, forbidden).argsort()
        cases = [
            describe_image(self.images.records[row].name, image_metrics, row, forbidden)
            | {"images": (inputs[row], self.edits[row], self.outputs[row])}
            for row in order[~has_passed[order]][:CASES_SHOWN].tolist()
        ]
        count = int(getattr(image_metrics, measure).sum())
        return Check(group, name, measure, count, len(inputs), threshold, held_out, cases)
