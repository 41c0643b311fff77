"""Building a protected encoder and verifying it, until the lists hold or the rounds run out."""

from dataclasses import dataclass

from upath import UPath

from securet2i_core.data.photos import PhotoRecord, PhotoStore
from securet2i_core.networks.vae_backbone import StoredVae, save_vae
from securet2i_core.recipes.latent.base import LatentRecipe
from securet2i_core.recipes.latent.description import PHOTOS_PER_TASK, describe_photos
from securet2i_core.recipes.latent.gate import GateRecipe
from securet2i_core.recipes.latent.measurement import EncoderPairRef, Measurement
from securet2i_core.recipes.latent.paper import PaperRecipe
from securet2i_core.recipes.latent.run import LatentRun, ProtectedEncoder, Verdict
from securet2i_core.training.executor import Executor
from securet2i_core.utils import storage
from securet2i_core.utils.progress import print_message
from securet2i_core.utils.timer import PhaseTimer

RECIPES: dict[str, type[LatentRecipe]] = {"switch": GateRecipe, "paper": PaperRecipe}


def protect_encoder(
    executor: Executor, run: LatentRun, work_directory: UPath, timer: PhaseTimer
) -> None:
    """Complete `run`, whose protected VAE is then in `work_directory`."""
    recipe = RECIPES[run.config.recipe](run, work_directory)
    # Decoding tests the fitted parts, so an update, which keeps them, does not repeat it.
    sample_size = 0 if run.artifacts else run.config.vae.decoded_images
    decoded = {r for role in ("forbid", "permit") for r in run.select(role)[:sample_size]}
    with timer.time_phase("prepare"):
        describe_photos(executor, run, recipe.descriptor_directory)
    with timer.time_phase("protect"):
        for run.rounds in range(1, recipe.max_rounds + 1):
            vae = recipe.build(executor)
            executor.close()  # Verification needs the training workers' memory.
            with storage.atomic_directory(work_directory / "candidate", private=True) as directory:
                save_vae(vae, directory)
            del vae
            run.model = StoredVae.from_directory(work_directory / "candidate")
            pending = [
                r for r in run.select("forbid", "permit") if not recipe.is_measurement_current(r)
            ]
            _measure_photos(executor, run, [(record, record in decoded) for record in pending])
            failure_count = len(run.get_failures("forbid") + run.get_failures("permit"))
            if not failure_count or run.rounds == recipe.max_rounds:
                break
            print_message(
                f"Round {run.rounds}: {failure_count} listed images fail; enrolling again"
            )
    with timer.time_phase("evaluate"):
        unlisted = run.select("unseen", "forbid_held_out", "permit_held_out")
        judge = PhotoJudge(run.store, run.get_protected_encoder())
        verdicts = executor.map_items("Scoring unseen images", judge, unlisted, PHOTOS_PER_TASK)
        run.unlisted_verdicts = {r.hash: v for r, v in zip(unlisted, verdicts, strict=True)}


def _measure_photos(
    executor: Executor, run: LatentRun, items: list[tuple[PhotoRecord, bool]]
) -> None:
    measurer = PhotoMeasurer(run.store, run.get_protected_encoder().encoders)
    for (record, _), measurement in zip(
        items, executor.map_items("Verifying", measurer, items), strict=True
    ):
        run.evidence[record.hash] = run.evidence[record.hash].with_measurement(measurement)


@dataclass(frozen=True)
class PhotoMeasurer:
    """Maps a stored photograph, and whether to decode it, to its measurement."""

    store: PhotoStore
    encoders: EncoderPairRef

    def __call__(self, item: tuple[PhotoRecord, bool]) -> Measurement:
        return self.encoders.measure(self.store.read(item[0]), decode=item[1])


@dataclass(frozen=True)
class PhotoJudge:
    """Maps a stored photograph to its verdict."""

    store: PhotoStore
    encoder: ProtectedEncoder

    def __call__(self, record: PhotoRecord) -> Verdict:
        return self.encoder.judge(self.store.read(record))
