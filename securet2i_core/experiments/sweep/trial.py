"""Training and scoring one trial of a sweep."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.corruptions import CORRUPTIONS
from securet2i_core.editors import inference
from securet2i_core.ops.image_metrics import compute_image_metrics
from securet2i_core.preparation.inputs import RunInputs, compute_latents_and_edits, shares_latents
from securet2i_core.recipes.runner import protect_editor
from securet2i_core.training.executor import Executor
from securet2i_core.utils.timer import PhaseTimer

HARD_CORRUPTIONS = ("crop 80%, JPEG 30", "flip, rotation 5 degrees")
MAX_ALTERED_IMAGES = 100


@dataclass(frozen=True)
class TrialEvaluator:
    """The test data of all trials. Scores use the reference blur, whatever the blur target."""

    run_inputs: RunInputs
    copies: Tensor
    """Corrupted copies of forbidden images: uint8, (count, 3, height, width)."""
    latents: Tensor
    edits: Tensor

    @classmethod
    def from_inputs(cls, executor: Executor, run_inputs: RunInputs) -> TrialEvaluator:
        seed = run_inputs.scoring_seed
        pixels = run_inputs.dataset.select_splits("forbid")[:MAX_ALTERED_IMAGES].inputs
        copies = torch.cat([CORRUPTIONS[name].apply(pixels, seed) for name in HARD_CORRUPTIONS])
        latents, edits = compute_latents_and_edits(
            executor, run_inputs.config, run_inputs.editor, copies, seed
        )
        return cls(run_inputs, copies, latents, edits)

    def score(self, executor: Executor, config: Config, work_directory: UPath) -> dict[str, float]:
        """Trains with `config`. Returns the fractions `blocked` (of forbidden images and their
        copies), `listed_blocked` (without the copies) and `kept` (of permitted and unseen ones)."""
        dataset, seed = self.run_inputs.dataset, self.run_inputs.scoring_seed
        run_inputs = replace(self.run_inputs, config=config)
        result = protect_editor(executor, run_inputs, work_directory, PhaseTimer())
        latents = self.latents if shares_latents(config) else None
        outputs = inference.edit_images(
            executor, "Editing copies", result.protected, self.copies, seed, latents
        )
        masks = run_inputs.editor.get_masks(self.copies, seed)
        copies_blocked = compute_image_metrics(self.copies, self.edits, outputs, masks).blocked
        listed_blocked = result.image_metrics.blocked[dataset.get_split_indices("forbid")]
        flags = {
            "blocked": torch.cat([listed_blocked, copies_blocked]),
            "kept": result.image_metrics.kept[dataset.get_split_indices("permit", "unseen")],
            "listed_blocked": listed_blocked,
        }
        return {name: round(float(values.float().mean()), 4) for name, values in flags.items()}
