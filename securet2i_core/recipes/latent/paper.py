"""The paper's Algorithm 1 on a VAE's encoder, of any architecture, with its losses on latents."""

from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.data.photos import PhotoRecord, PhotoStore, resize_to_resolution, to_batch
from securet2i_core.gating.vae.fitting import compute_moment_loss
from securet2i_core.networks.vae_backbone import StoredVae, load_vae, save_vae
from securet2i_core.networks.vae_topology import encode_moments
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.pixels import to_float
from securet2i_core.preparation.unrolled import compute_rate_growth
from securet2i_core.recipes.latent.base import LatentRecipe
from securet2i_core.training.executor import Executor
from securet2i_core.training.job_spec import JobSpec
from securet2i_core.training.loop import Batch, TrainCallback, TrainSpec, create_adam, run_training
from securet2i_core.utils import storage
from securet2i_core.utils.device import get_device


class PaperRecipe(LatentRecipe):
    def build(self, executor: Executor) -> AutoencoderKL:
        run = self.run
        photos = PhotoList(run.store, run.select("forbid") + run.select("permit"))
        job = EncoderTraining(run.editor, photos, run.config, run.resolution).create_job(
            self.work_directory
        )
        executor.fit([job])
        run.jobs.append(job)
        return load_vae(storage.fetch_directory(job.output_directory))


@dataclass(frozen=True)
class PhotoList:
    store: PhotoStore
    records: list[PhotoRecord]

    @property
    def content_key(self) -> str:
        return storage.compute_cache_key([(record.role, record.hash) for record in self.records])


@dataclass(frozen=True)
class EncoderTraining(JobSpec):
    """Each epoch runs the forbid list, then the permit list."""

    name = "paper"
    vae: StoredVae
    photos: PhotoList
    config: Config
    resolution: int

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        # Not channels-last, in which a CPU takes about three times as long for weight gradients.
        vae, settings = self.vae.load().to(get_device()), self.config.paper
        records, targets = self.photos.records, []
        for record in records:
            image = self._load_image(record)
            image = make_blur_target(image, self.config.vague) if record.is_forbidden else image
            targets.append(encode_moments(vae, image))
            callback.on_step("encoding targets", len(targets), len(records))

        def compute_image_loss(index: int) -> Tensor:
            record, config = records[index], self.config
            # Doubled, so that the paper's lambdas of 0.5 give Algorithm 1's unweighted steps.
            weight = 2 * (config.lambda_forbid if record.is_forbidden else config.lambda_permit)
            return weight * compute_moment_loss(
                encode_moments(vae, self._load_image(record)), targets[index]
            )

        def compute_loss(batch: Batch) -> Tensor:
            return torch.cat([compute_image_loss(index) for index in batch["index"].tolist()])

        if settings.recompute:
            vae.enable_gradient_checkpointing()
        forbid_count = sum(record.is_forbidden for record in records)
        lists = torch.arange(len(records)).tensor_split([forbid_count])
        batches = [batch for indices in lists for batch in indices.split(settings.batch)]
        parameters, rate = vae.encoder.requires_grad_(True).parameters(), settings.learning_rate
        is_sgd = settings.optimiser == "sgd"
        spec = TrainSpec(
            "paper",
            vae.encoder,
            compute_loss,
            lambda update: {"index": batches[update % len(batches)]},
            [torch.optim.SGD(parameters, rate) if is_sgd else create_adam(parameters, rate, 0.999)],
            settings.epochs * len(batches),
            lambda update: compute_rate_growth(settings, update // len(batches)),
            max_gradient_norm=None,
        )
        loss_history = run_training(spec, callback)
        save_vae(vae, output_directory)
        return loss_history

    def _load_image(self, record: PhotoRecord) -> Tensor:
        return to_float(
            to_batch(resize_to_resolution(self.photos.store.read(record), self.resolution))
        )
