"""The paper's recipe, Algorithm 1: each epoch runs the forbid list, then the permit list."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.editors import inference
from securet2i_core.editors.reference import EditorRef
from securet2i_core.ops.losses import l1_loss
from securet2i_core.preparation.editor_training import EditorTrainingSpec
from securet2i_core.preparation.unrolled import Examples, create_unrolled_spec
from securet2i_core.recipes.base import Recipe, RoundResult
from securet2i_core.recipes.baselines import METHODS, MethodInputs
from securet2i_core.training.executor import Executor, Job
from securet2i_core.training.job_spec import JobSpec, StoredTensors
from securet2i_core.training.loop import Batch, TrainCallback, run_training
from securet2i_core.utils import storage


class PaperRecipe(Recipe):
    def train_round(self, executor: Executor, failures: Tensor) -> RoundResult:
        job = self._create_job(executor)
        executor.fit([job])
        return RoundResult(EditorRef.from_directory(job.output_directory / "model"), [job])

    def _create_job(self, executor: Executor) -> Job:
        config, editor = self.run_inputs.config, self.run_inputs.editor
        dataset, latents = self.run_inputs.dataset, self.run_inputs.latents
        forbid, permit = dataset.get_split_indices("forbid"), dataset.get_split_indices("permit")
        if (
            config.method == "retrain"
        ):  # It has no forbid loss, and trains on the permit list alone.
            images = StoredTensors.write(self.work_directory, {"pixels": dataset.inputs[permit]})
            spec = EditorTrainingSpec.from_config(config, editor.get_untrained(), images)
            return spec.create_job(storage.get_cache_directory())
        derived = {
            "latents": latents[torch.cat([forbid, permit])],
            "permit.trajectories": inference.compute_trajectories(
                executor, editor, latents[permit]
            ),
        }
        pixels = {"forbid": dataset.inputs[forbid], "permit": dataset.inputs[permit]}
        images = StoredTensors.write(self.work_directory, pixels, derived)
        return PaperSpec(config, editor, images).create_job(self.work_directory)


@dataclass(frozen=True)
class PaperSpec(JobSpec):
    """Trains `editor` with `config.method`, and saves it in the output's `model/`."""

    name = "paper"
    config: Config
    editor: EditorRef
    images: StoredTensors

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        config, editor, images = self.config, self.editor.load_pixel_editor(), self.images.load()
        forbid, permit, method = images["forbid"], images["permit"], METHODS[config.method]
        method_inputs = MethodInputs(config, forbid, permit)

        # Doubled, so that the paper's lambdas of 0.5 give Algorithm 1's unweighted steps.
        def compute_loss(outputs: Tensor, batch: Batch) -> Tensor:
            permit_indices = batch["row"].cpu() - len(forbid)
            if permit_indices[0] >= 0:
                targets = images["permit.trajectories"][permit_indices, batch["step"].cpu()]
                return 2 * config.lambda_permit * l1_loss(outputs, targets.to(outputs))
            targets = method.get_target(method_inputs, batch).to(outputs)
            loss = method.compute_loss(method_inputs, batch, outputs, targets)
            return 2 * config.lambda_forbid * loss

        examples = Examples(torch.cat([forbid, permit]), images["latents"])
        group_sizes = [len(forbid), len(permit)]
        spec = create_unrolled_spec(
            self.name, editor, examples, group_sizes, config.paper, compute_loss, config.seed
        )
        loss_history = run_training(spec, callback)
        editor.mark_protected()
        editor.save(output_directory / "model")
        return loss_history
