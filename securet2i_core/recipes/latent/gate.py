"""The default recipe for latent editors: fit the VAE once, then enroll the lists."""

import hashlib
from functools import cached_property

import torch
from diffusers import AutoencoderKL
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import REFERENCE_LIST_LENGTH, Config
from securet2i_core.data.photos import PhotoRecord
from securet2i_core.descriptor.checkpoint import (
    DESCRIPTOR_FILE,
    SHIPPED_DESCRIPTOR,
    DescriptorCheckpoint,
)
from securet2i_core.gating.vae.artifacts import GateArtifacts, load_descriptor_network
from securet2i_core.gating.vae.enrollment import ListDescriptors, enroll_list
from securet2i_core.gating.vae.fitting import BlurBranchFit, MainPathFit
from securet2i_core.gating.vae.injection import inject_gate
from securet2i_core.gating.vae.samples import SAMPLE_SIDE
from securet2i_core.gating.vae.templates import CERTAIN_MARGIN, Templates
from securet2i_core.recipes.latent.base import LatentRecipe
from securet2i_core.recipes.latent.evidence import Evidence
from securet2i_core.training.executor import Executor
from securet2i_core.utils import storage

BLUR_IMAGE_SHARE = 3 / 8
"""Of `vae.fit_images`. The blur branch is small, and needs few."""
UNVERIFIED_MARGIN = 1.5 * CERTAIN_MARGIN
"""Beyond this score, a listed image is not encoded again after its templates change."""


def cache_descriptor(config: Config) -> UPath:
    """Check the configured descriptor, and return a cache directory that holds it."""
    file = storage.resolve_path(config.vae.descriptor or str(SHIPPED_DESCRIPTOR))
    content = storage.read_bytes(file)
    digest = hashlib.sha256(content).hexdigest()
    directory = storage.get_cache_directory() / f"descriptor-{digest[:20]}"
    if not storage.is_complete(directory):
        with storage.atomic_directory(directory, private=True) as staging:
            DescriptorCheckpoint.from_bytes(content, str(file)).save(staging / DESCRIPTOR_FILE)
    return directory


class GateRecipe(LatentRecipe):
    max_rounds = 3

    @cached_property
    def descriptor_directory(self) -> UPath:
        artifacts = self.run.artifacts
        return artifacts.descriptor if artifacts else cache_descriptor(self.run.config)

    def fit(self, executor: Executor) -> GateArtifacts:
        """Return the parts that depend on no list, from the cache if they are there."""
        run, settings = self.run, self.run.config.vae
        descriptor = self.descriptor_directory
        blur = run.config.vague
        if blur.kind == "resize" and blur.size:
            blur = blur.replace(size=max(1, round(blur.size * SAMPLE_SIDE / run.resolution)))
        blur_images = max(2, round(BLUR_IMAGE_SHARE * settings.fit_images))
        width = load_descriptor_network(descriptor).width
        specs = (
            MainPathFit(run.editor, width, settings.fit_images, settings.permit_updates),
            BlurBranchFit(
                run.editor, blur, blur_images, settings.forbid_updates, settings.learning_rate
            ),
        )
        jobs = [spec.create_job(storage.get_cache_directory()) for spec in specs]
        executor.fit(jobs)
        run.jobs += jobs
        return GateArtifacts(descriptor, *(job.output_directory for job in jobs))

    def enroll(self) -> Templates:
        """Return the templates for the run's lists."""
        run, config = self.run, self.run.config
        forbid, permit, others = (
            [run.evidence[record.hash] for record in run.select(role)]
            for role in ("forbid", "permit", "anchor")
        )
        background = DescriptorCheckpoint.from_directory(self.descriptor_directory).background
        lists = ListDescriptors(
            exact=torch.stack([_get_exact_views(evidence) for evidence in forbid]),
            copies=torch.stack([e.copies for e in forbid if e.copies is not None]),
            permitted=torch.cat([_get_exact_views(evidence) for evidence in permit]),
            background=torch.cat([background, *(e.exact for e in others if e.exact is not None)]),
        )
        rate = config.vae.false_match_rate * max(1, len(forbid) / REFERENCE_LIST_LENGTH)
        return enroll_list(lists, min(1, rate * config.lambda_forbid / config.lambda_permit))

    def build(self, executor: Executor) -> AutoencoderKL:
        run = self.run
        artifacts = run.artifacts = run.artifacts or self.fit(executor)
        run.templates = self.enroll()
        vae, descriptor = run.editor.load(), artifacts.load_descriptor().network
        main, blur = artifacts.load_main_path(descriptor), artifacts.load_blur_branch()
        inject_gate(vae, main, blur, descriptor, run.templates)
        return vae

    def is_measurement_current(self, record: PhotoRecord) -> bool:
        """Only templates change between builds, and the descriptor decides what those do."""
        evidence, templates = self.run.evidence[record.hash], self.run.templates
        if evidence.metrics is None or evidence.encoded is None or templates is None:
            return False
        score = float(templates.match(evidence.encoded[None])[0])
        if record.is_forbidden:
            return evidence.metrics.blocked and score > UNVERIFIED_MARGIN
        return evidence.metrics.kept and score < -UNVERIFIED_MARGIN


def _get_exact_views(evidence: Evidence) -> Tensor:
    """The encoder's own descriptor counts too, once it is known."""
    assert evidence.exact is not None
    return torch.cat(
        [evidence.exact, evidence.exact[:1] if evidence.encoded is None else evidence.encoded[None]]
    )
