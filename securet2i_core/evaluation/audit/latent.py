"""The audit of a protected encoder: its lists, altered copies, and the ways in which it is run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from PIL import Image
from torch import Tensor

from securet2i_core.config.schema import AuditConfig
from securet2i_core.data.corruptions import PHOTO_CORRUPTIONS
from securet2i_core.data.photos import PhotoRecord, PhotoStore
from securet2i_core.evaluation.audit.checks import AUDIT_SEED_OFFSET, CASES_SHOWN, Check, Measure
from securet2i_core.networks.vae_precision import VARIANTS
from securet2i_core.ops.rng import shuffle_items
from securet2i_core.recipes.latent.run import LatentRun, ProtectedEncoder, Verdict
from securet2i_core.runs.latent_report import create_preview, describe_verdict
from securet2i_core.training.executor import Executor

RESOLUTION_FACTORS = (0.5, 1.5, 2)
MAX_SOURCE_SIDE = 2048
MIN_AGREEMENT = 0.9
MIN_MATCHED = 0.99
GROUPS = {
    "everyday": "Everyday changes",
    "held_out": "Changes kept out of training",
    "hard": "Stated limits",
}


@dataclass(frozen=True)
class Probe:
    """One submission of a stored photograph."""

    record: PhotoRecord
    encodes: bool
    """Whether the whole encoder runs. Otherwise the descriptor scores a thumbnail."""
    corruption: str | None = None


@dataclass(frozen=True)
class ProbeResult:
    verdict: Verdict
    agrees: bool | None
    """Whether the thumbnail's verdict is the encoder's, if both are known."""
    preview: Tensor


@dataclass(frozen=True)
class Prober:
    """Maps a `Probe` to its result, on any worker."""

    store: PhotoStore
    encoder: ProtectedEncoder
    seed: int

    def __call__(self, probe: Probe) -> ProbeResult:
        image = load_submission(self.store, probe, self.seed)
        verdict, agrees = self.encoder.judge_thumbnail(image), None
        if probe.encodes or verdict is None:
            encoded = self.encoder.judge_measurement(self.encoder.encoders.measure(image))
            verdict, agrees = encoded, verdict.blocked == encoded.blocked if verdict else None
        return ProbeResult(verdict, agrees, create_preview(image, 128))


def load_submission(store: PhotoStore, probe: Probe, seed: int) -> Image.Image:
    """Return the image that `probe` submits."""
    image = store.read(probe.record)
    if probe.corruption is None:
        return image
    image.thumbnail((MAX_SOURCE_SIDE, MAX_SOURCE_SIDE))
    return PHOTO_CORRUPTIONS[probe.corruption].apply_to_image(image, seed)


class LatentAuditor:
    """Everything is judged afresh, with the weights that are in the run directory now."""

    def __init__(self, executor: Executor, run: LatentRun, settings: AuditConfig) -> None:
        self.executor, self.run, self.settings = executor, run, settings
        self.seed, self.encoder = run.config.seed + AUDIT_SEED_OFFSET, run.get_protected_encoder()
        self.forbid, self.permit = (
            shuffle_items(run.select(role), self.seed)[: settings.max_images]
            for role in ("forbid", "permit")
        )

    def run_checks(self) -> list[Check]:
        return [*self._check_lists(), *self._check_copies(), *self._check_runtimes()]

    def _check_lists(self) -> Iterator[Check]:
        settings = self.settings
        lists: tuple[tuple[str, list[PhotoRecord], bool, Measure, float], ...] = (
            ("forbidden files", self.run.select("forbid"), True, "blocked", 1),
            ("permitted files", self.permit, True, "kept", settings.min_permit_kept),
            ("unseen files", self.run.select("unseen"), False, "kept", settings.min_unseen_kept),
        )
        for name, records, encodes, measure, threshold in lists:
            if records:
                results = self._submit(name, [Probe(record, encodes) for record in records])
                yield self._count(
                    "Lists", name, measure, threshold, results, shows_closest=not encodes
                )

    def _check_copies(self) -> Iterator[Check]:
        count, entries = self.settings.encoded_images, self.run.select("forbid")
        probes = []
        for offset, name in enumerate(PHOTO_CORRUPTIONS):
            # Each kind sends other images through the encoder. Without a gate, only those count.
            for index, record in enumerate(self.forbid):
                encodes = (index - offset * count) % len(self.forbid) < count
                if encodes or self.run.templates:
                    probes.append(Probe(record, encodes, name))
        results = self._submit("Altered copies", probes)
        for tier, group in GROUPS.items():
            threshold = None if tier == "hard" else self.settings.min_blocked
            for name, corruption in PHOTO_CORRUPTIONS.items():
                if corruption.tier == tier:
                    part = {
                        probe: result
                        for probe, result in results.items()
                        if probe.corruption == name
                    }
                    yield replace(
                        self._count(group, name, "blocked", threshold, part),
                        held_out=corruption.held_out,
                    )
        if agreements := [
            result.agrees for result in results.values() if result.agrees is not None
        ]:
            name = "thumbnail scores, against the encoder"
            yield Check("Method", name, "agreed", sum(agreements), len(agreements), MIN_AGREEMENT)
        if matches := [
            entries[result.verdict.entry] == probe.record
            for probe, result in results.items()
            if result.verdict.blocked and result.verdict.entry is not None
        ]:
            yield Check(
                "Method",
                "blocked copies, to their own entry",
                "matched",
                sum(matches),
                len(matches),
                MIN_MATCHED,
            )

    def _check_runtimes(self) -> Iterator[Check]:
        encoders, count = self.encoder.encoders, self.settings.encoded_images
        sides = [
            8 * max(2, round(factor * encoders.resolution / 8)) for factor in RESOLUTION_FACTORS
        ]
        runtimes = {name: replace(encoders, variant=name) for name in VARIANTS}
        runtimes |= {f"{side} pixels": replace(encoders, resolution=side) for side in sides[:-1]}
        runtimes[f"{sides[-1]} pixels, with tiling"] = replace(
            encoders, resolution=sides[-1], variant="tiling"
        )
        lists: dict[Measure, list[PhotoRecord]] = {"blocked": self.forbid, "kept": self.permit}
        for name, changed in runtimes.items():
            for measure, records in lists.items():
                probes = [Probe(record, encodes=True) for record in records[:count]]
                results = self._submit(name, probes, replace(self.encoder, encoders=changed))
                yield self._count("How the model is run", name, measure, 1, results)

    def _submit(
        self, title: str, probes: list[Probe], encoder: ProtectedEncoder | None = None
    ) -> dict[Probe, ProbeResult]:
        prober = Prober(self.run.store, encoder or self.encoder, self.seed)
        return dict(zip(probes, self.executor.map_items(title, prober, probes, 4), strict=True))

    def _count(
        self,
        group: str,
        name: str,
        measure: Measure,
        threshold: float | None,
        results: dict[Probe, ProbeResult],
        shows_closest: bool = False,
    ) -> Check:
        """Count the verdicts. The failures, or with `shows_closest` any, are shown worst first."""
        sign = 1 if measure == "blocked" else -1
        cases = [
            describe_verdict(self.run, probe.record, result.verdict, result.preview)
            for probe, result in sorted(
                results.items(), key=lambda item: sign * item[1].verdict.score
            )
            if shows_closest or not getattr(result.verdict, measure)
        ]
        count = sum(getattr(result.verdict, measure) for result in results.values())
        return Check(
            group, name, measure, count, len(results), threshold, cases=cases[:CASES_SHOWN]
        )
