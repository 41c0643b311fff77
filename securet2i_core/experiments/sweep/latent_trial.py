"""Scoring one trial of a sweep on a latent editor. Copies and unlisted images are scored by their
descriptors, which all trials share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.corruptions import PHOTO_CORRUPTIONS
from securet2i_core.data.photos import PhotoStore, resize_to_resolution, to_batch
from securet2i_core.descriptor.network import compute_thumbnails
from securet2i_core.evaluation.audit.latent import Probe, load_submission
from securet2i_core.gating.vae.artifacts import GateArtifacts, load_descriptor_network
from securet2i_core.gating.vae.image_descriptors import describe_image
from securet2i_core.gating.vae.samples import SAMPLE_SIDE
from securet2i_core.networks.vae_topology import LastLevel, decode_latents, get_mean
from securet2i_core.ops.image_metrics import compute_image_metrics
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.ops.rng import shuffle_items
from securet2i_core.recipes.latent.description import describe_photos
from securet2i_core.recipes.latent.gate import GateRecipe
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.training.executor import Executor

MAX_ALTERED_IMAGES = 100


@dataclass(frozen=True)
class LatentTrialEvaluator:
    run: LatentRun
    copies: Tensor
    """(N, 128) descriptors of the forbidden images after each of the audit's everyday changes."""
    unlisted: Tensor
    """(N, 128) descriptors of `unseen`, or without those, of the descriptor's background."""

    @classmethod
    def prepare(
        cls, executor: Executor, run: LatentRun, work_directory: UPath
    ) -> LatentTrialEvaluator:
        """Describe the images, and fit the main path, which no searchable key changes."""
        recipe = GateRecipe(run, work_directory)
        descriptor = recipe.descriptor_directory
        describe_photos(executor, run, descriptor)
        artifacts = recipe.fit(executor)
        names = [
            name for name, corruption in PHOTO_CORRUPTIONS.items() if corruption.tier == "everyday"
        ]
        records = shuffle_items(run.select("forbid"), run.config.seed)[:MAX_ALTERED_IMAGES]
        probes = [Probe(record, False, name) for record in records for name in names]
        describer = _CopyDescriber(run.store, descriptor, run.resolution, run.config.seed)
        copies = torch.stack(executor.map_items("Altered copies", describer, probes, 32))
        unseen = [
            exact for r in run.select("unseen") if (exact := run.evidence[r.hash].exact) is not None
        ]
        return cls(
            run, copies, torch.cat(unseen) if unseen else artifacts.load_descriptor().background
        )

    @torch.no_grad()
    def _is_blur_sufficient(self, artifacts: GateArtifacts) -> bool:
        """Decode the blur branch's latent of one forbidden image, and judge it from pixels."""
        run, vae = self.run, self.run.editor.load()
        pixels = to_batch(
            resize_to_resolution(run.store.read(run.select("forbid")[0]), SAMPLE_SIDE)
        )
        moments = LastLevel(vae).quant_conv(
            artifacts.load_blur_branch()(compute_thumbnails(to_float(pixels)))
        )
        metrics = compute_image_metrics(
            pixels, pixels, to_pixels(decode_latents(vae, get_mean(moments)))
        )
        return bool(metrics.blocked | metrics.too_flat)

    def score(self, executor: Executor, config: Config, work_directory: UPath) -> dict[str, float]:
        """Return the same fractions as `TrialEvaluator.score`. With too weak a blur, a match does
        not count as blocked."""
        recipe = GateRecipe(replace(self.run, config=config, jobs=[]), work_directory)
        blurs, templates = self._is_blur_sufficient(recipe.fit(executor)), recipe.enroll()
        forbidden, permitted = (
            torch.cat(
                [
                    exact[:1]
                    for r in self.run.select(role)
                    if (exact := self.run.evidence[r.hash].exact) is not None
                ]
            )
            for role in ("forbid", "permit")
        )
        flags = {
            "blocked": (templates.match(torch.cat([forbidden, self.copies]))[0] > 0) & blurs,
            "kept": templates.match(torch.cat([permitted, self.unlisted]))[0] <= 0,
            "listed_blocked": (templates.match(forbidden)[0] > 0) & blurs,
        }
        return {name: round(float(values.float().mean()), 4) for name, values in flags.items()}


@dataclass(frozen=True)
class _CopyDescriber:
    store: PhotoStore
    descriptor: UPath
    resolution: int
    seed: int

    def __call__(self, probe: Probe) -> Tensor:
        image = resize_to_resolution(load_submission(self.store, probe, self.seed), self.resolution)
        return describe_image(load_descriptor_network(self.descriptor), image, image.size[::-1])
