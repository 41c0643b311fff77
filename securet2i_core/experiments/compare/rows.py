"""One row of a comparison: scoring it, and saving it so that a restart can skip it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from upath import UPath

from securet2i_core.data.dataset import Split
from securet2i_core.evaluation.metrics.sets import Scorer, score_sets
from securet2i_core.networks.weights import load_tensors, save_tensors
from securet2i_core.recipes.runner import ProtectionResult
from securet2i_core.utils import storage

RECORD_FILE = "row.json"
PLOTTED_SPLITS: tuple[Split, ...] = ("permit", "forbid")


@dataclass(frozen=True)
class Row:
    labels: dict[str, str]
    """Its data set, editor, prompt and method."""
    scores: dict[str, dict[str, Any]]
    """By set. `forbid` is scored against the blur, and `forbid_edit` against the edit."""
    tensors: dict[str, Tensor]
    """For the figures: each list's inputs, outputs and features."""

    @classmethod
    def score(cls, labels: dict[str, str], result: ProtectionResult, scorer: Scorer) -> Row:
        dataset, edits, counts = (
            result.run_inputs.dataset,
            result.run_inputs.edits,
            result.get_counts(),
        )
        scores = {split: row | counts[split] for split, row in score_sets(scorer, result).items()}
        rows = dataset.get_split_indices("forbid")
        scores["forbid_edit"] = scorer.score(result.outputs[rows], edits[rows]) | counts["forbid"]
        tensors: dict[str, Tensor] = {}
        for split in PLOTTED_SPLITS:
            outputs = result.outputs[dataset.get_split_indices(split)]
            tensors |= {
                f"{split}.inputs": dataset.select_splits(split).inputs,
                f"{split}.outputs": outputs,
            }
            tensors[f"{split}.features"] = scorer.features(outputs)[0]
        return cls(labels | {"extractor": scorer.extractor}, scores, tensors)

    @classmethod
    def load(cls, directory: UPath) -> Row:
        tensors = load_tensors(storage.fetch_directory(directory) / "tensors.safetensors")
        return cls(**storage.read_record(directory / RECORD_FILE), tensors=tensors)

    def save(self, directory: UPath) -> None:
        with storage.atomic_directory(directory, private=True) as staging_directory:
            save_tensors(self.tensors, staging_directory / "tensors.safetensors")
            record = {"labels": self.labels, "scores": self.scores}
            storage.write_record(UPath(staging_directory / RECORD_FILE), record)
