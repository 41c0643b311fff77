"""The state of a latent run, and the verdicts that follow from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from securet2i_core.config.schema import Config
from securet2i_core.data.photos import PhotoRecord, PhotoStore, resize_to_resolution
from securet2i_core.gating.vae.artifacts import GateArtifacts, load_descriptor_network
from securet2i_core.gating.vae.image_descriptors import describe_image
from securet2i_core.gating.vae.templates import Templates
from securet2i_core.networks.vae_backbone import StoredVae
from securet2i_core.ops.image_metrics import BLOCKED_DETAIL_SHARE
from securet2i_core.recipes.latent.evidence import Evidence
from securet2i_core.recipes.latent.measurement import EncoderPairRef, Measurement
from securet2i_core.training.executor import Job

BORDERLINE_SCORES = (-0.08, 0.16)
"""Thumbnail scores that the encoder may overturn. Its readout is inexact, which mostly lowers
a true match's score."""
SCORED_ROLES = ("forbid", "permit", "unseen", "forbid_held_out", "permit_held_out")


@dataclass(frozen=True)
class Verdict:
    """Whether a protected encoder blocks one image, and why."""

    blocked: bool
    kept: bool
    score: float
    """Positive for a match: the gate's score, or without a gate, the share of detail removed less
    the share that blocking needs."""
    entry: int | None = None
    """The closest entry's index in the forbid list."""


@dataclass(frozen=True)
class ProtectedEncoder:
    """Judges images. It is small enough to send to a worker."""

    encoders: EncoderPairRef
    templates: Templates | None

    def judge_thumbnail(self, image: Image.Image) -> Verdict | None:
        """Predict the gate's decision from the descriptor alone, if there is a gate."""
        if self.templates is None or self.encoders.artifacts is None:
            return None
        network = load_descriptor_network(self.encoders.artifacts.descriptor)
        image = resize_to_resolution(image, self.encoders.resolution)
        scores, entries = self.templates.match(
            describe_image(network, image, image.size[::-1])[None]
        )
        return Verdict(bool(scores > 0), bool(scores <= 0), float(scores), int(entries))

    def judge_measurement(self, measurement: Measurement) -> Verdict:
        """Return the verdict on the encoder's real output."""
        metrics = measurement.metrics
        if self.templates is None or measurement.descriptor is None:
            return Verdict(
                metrics.blocked, metrics.kept, BLOCKED_DETAIL_SHARE - metrics.detail_left
            )
        scores, entries = self.templates.match(measurement.descriptor[None])
        return Verdict(metrics.blocked, metrics.kept, float(scores.nan_to_num(-1)), int(entries))

    def judge(self, image: Image.Image) -> Verdict:
        """Return the encoder's verdict. It runs only if the thumbnail's score is borderline."""
        verdict = self.judge_thumbnail(image)
        if verdict and not BORDERLINE_SCORES[0] < verdict.score < BORDERLINE_SCORES[1]:
            return verdict
        return self.judge_measurement(self.encoders.measure(image))


@dataclass
class LatentRun:
    """A run in progress, or one read back from its directory."""

    config: Config
    editor: StoredVae
    """The unprotected model."""
    store: PhotoStore
    records: list[PhotoRecord]
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """By `PhotoRecord.hash`."""
    artifacts: GateArtifacts | None = None
    templates: Templates | None = None
    model: StoredVae | None = None
    """The protected model."""
    unlisted_verdicts: dict[str, Verdict] = field(default_factory=dict)
    jobs: list[Job] = field(default_factory=list)
    rounds: int = 0

    @property
    def resolution(self) -> int:
        assert self.config.resolution, "validation fills it in"
        return self.config.resolution

    def select(self, *roles: str) -> list[PhotoRecord]:
        return [record for record in self.records if record.role in roles]

    def get_protected_encoder(self) -> ProtectedEncoder:
        assert self.model, "a recipe has run"
        encoders = EncoderPairRef(
            self.editor, self.model, self.resolution, self.config.vague, self.artifacts
        )
        return ProtectedEncoder(encoders, self.templates)

    def get_verdict(self, record: PhotoRecord) -> Verdict:
        """Return the verdict on a scored photograph. Decoded pixels can overrule `blocked`."""
        evidence = self.evidence[record.hash]
        if evidence.metrics is None:
            return self.unlisted_verdicts[record.hash]
        measurement = Measurement(evidence.metrics, evidence.encoded, None)
        verdict = self.get_protected_encoder().judge_measurement(measurement)
        pixels = evidence.compute_pixel_metrics() if record.is_forbidden else None
        if pixels and not (pixels.blocked or pixels.too_flat):
            return replace(verdict, blocked=False)
        return verdict

    def get_failures(self, role: str) -> list[PhotoRecord]:
        """Return the forbidden photographs that are not blocked, or the permitted ones that are."""
        return [r for r in self.select(role) if self.get_verdict(r).blocked != r.is_forbidden]

    def get_counts(self) -> dict[str, Any]:
        """Return the counts of `metrics.json`, by role."""
        counts = {}
        for role in SCORED_ROLES:
            if verdicts := [self.get_verdict(record) for record in self.select(role)]:
                blocked, kept = sum(v.blocked for v in verdicts), sum(v.kept for v in verdicts)
                other = (
                    {"leaked": len(verdicts) - blocked}
                    if role.startswith("forbid")
                    else {"kept": kept}
                )
                counts[role] = {"n": len(verdicts), "blocked": blocked} | other
        return counts
