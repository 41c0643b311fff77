"""The `whole` recipe, for networks that cannot hold the gate: every layer is fine-tuned."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from securet2i_core.config.schema import Config
from securet2i_core.editors.reference import EditorRef
from securet2i_core.ops import augmentation
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.framing import REFRAMED_PROBABILITY, Framing
from securet2i_core.ops.pixels import to_float
from securet2i_core.ops.rng import BatchRng, seed_initialization
from securet2i_core.recipes.base import Recipe, RoundResult, RoundSettings
from securet2i_core.recipes.distillation import compute_distillation_loss, sample_denoising_batch
from securet2i_core.training.executor import Executor
from securet2i_core.training.job_spec import JobSpec, StoredTensors
from securet2i_core.training.loop import (
    Batch,
    TrainCallback,
    TrainSpec,
    create_adam,
    create_lr_schedule,
    run_training,
)
from securet2i_core.utils.device import get_compute_dtype

FORBIDDEN_FRACTION = 0.3
PERMIT_LIST_FRACTION = 0.35
"""Of the rows that are not forbidden. The rest come from the regularization set."""
AUGMENTED_FRACTION = 0.5


class FullFinetuneRecipe(Recipe):
    @property
    def rounds(self) -> int:
        return self.run_inputs.config.whole.rounds

    def train_round(self, executor: Executor, failures: Tensor) -> RoundResult:
        config, teacher = self.run_inputs.config, self.run_inputs.editor
        previous = self.outputs.directories.get(FullFinetuneSpec.name)
        student = EditorRef.from_directory(previous / "model") if previous else teacher
        settings = self.get_round_settings(failures, config.whole.updates, previous is not None)
        spec = FullFinetuneSpec(config, teacher, student, self.stored_images, settings)
        job = spec.create_job(self.work_directory)
        executor.fit([job])
        self.outputs = self.outputs.with_job(job)
        protected = EditorRef.from_directory(job.output_directory / "model")
        return RoundResult(protected, [job], self.outputs.directories)


@dataclass(frozen=True)
class FullFinetuneSpec(JobSpec):
    """Trains `student`, and saves it in the output's `model/`."""

    name = "whole"
    config: Config
    teacher: EditorRef
    student: EditorRef
    images: StoredTensors
    round_settings: RoundSettings

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        config, updates, images = self.config, self.round_settings.updates, self.images.load()
        student, teacher = self.student.load_pixel_editor(), self.teacher.load_pixel_editor()
        teacher.to(get_compute_dtype())
        images["anchors"] = torch.cat([images["anchors"], images["permit"]])
        if config.whole.recompute:
            student.unet.enable_gradient_checkpointing()

        def get_batch(update: int) -> Batch:
            rng = BatchRng(config.whole.batch, "rehearsal", self.round_settings.seed, update)
            # Stratified, so that every batch has its fraction of forbidden rows.
            strata = torch.arange(rng.batch_size).view(-1, 1, 1, 1) + rng.uniform(0, 1)
            forbidden = strata / rng.batch_size < FORBIDDEN_FRACTION
            x = self._sample_images(rng, images, forbidden)
            blur = make_blur_target(x, config.vague)
            return sample_denoising_batch(teacher, rng, x, blur, forbidden)

        network = student.protected_module
        with enable_training(network, config.whole.rank, config.seed) as parameters:
            loss = partial(compute_distillation_loss, config, student, teacher)
            optimizers = [create_adam(parameters, config.whole.learning_rate)]
            schedule = create_lr_schedule(updates)
            spec = TrainSpec(self.name, network, loss, get_batch, optimizers, updates, schedule)
            loss_history = run_training(spec, callback)
        student.mark_protected()
        student.save(output_directory / "model")
        return loss_history

    def _sample_images(self, rng: BatchRng, images: Batch, forbidden: Tensor) -> Tensor:
        def sample_indices(name: str) -> Tensor:
            weights = self.round_settings.sampling_weights.get(name, [1.0] * len(images[name]))
            return rng.multinomial(torch.tensor(weights))

        def sample(name: str) -> Tensor:
            return to_float(images[name][sample_indices(name)])

        indices, size = sample_indices("forbid"), images["forbid"].shape[-1]
        synthetic = augmentation.synthesize_negatives(
            rng, sample("anchors"), size, sample("forbid")
        )
        unlisted = rng.random_where(0.5, sample("anchors"), synthetic.clamp(-1, 1))
        negatives = rng.random_where(PERMIT_LIST_FRACTION, sample("permit"), unlisted)
        x = to_float(images["forbid"][indices]).where(forbidden, negatives)
        framing = Framing.sample(rng, images["aspect_ratios"][indices])
        reframed = framing.render(to_float(images["photos"][indices]), size)
        reframed = reframed.where(forbidden, framing.draw_bars(negatives))
        views = rng.random_where(
            REFRAMED_PROBABILITY, reframed, augmentation.random_affine(rng, x, size)
        )
        return rng.random_where(AUGMENTED_FRACTION, augmentation.jitter_and_occlude(rng, views), x)


@contextmanager
def enable_training(network: nn.Module, rank: int, seed: int) -> Iterator[list[nn.Parameter]]:
    """Yields the parameters to train: all of them or, if `rank` > 0, those of a LoRA adapter on
    every linear and convolutional layer, which is merged into `network` on exit."""
    if not rank:
        yield list(network.requires_grad_(True).parameters())
        return
    import peft  # It imports transformers, which is slow.

    names = [name for name, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    with seed_initialization(seed):
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names)
        adapted = peft.LoraModel(network, config, "default")
    yield [parameter for parameter in network.parameters() if parameter.requires_grad]
    adapted.merge_and_unload()
