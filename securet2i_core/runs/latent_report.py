"""A latent run's report: the counts, the decoded sample, and each image's score and match."""

from typing import Any

from PIL import Image
from torch import Tensor

from securet2i_core.data.image_io import to_image
from securet2i_core.data.photos import PhotoRecord, to_batch
from securet2i_core.ops.blur import make_blur_target
from securet2i_core.ops.image_metrics import compute_psnr
from securet2i_core.recipes.latent.run import SCORED_ROLES, LatentRun, Verdict
from securet2i_core.runs.html import render_template
from securet2i_core.runs.plots import plot_loss_curves
from securet2i_core.runs.report import TITLES

MAX_CASES_SHOWN = 24
PREVIEW_SIDE = 160
DECODED_SIDE = 420


def render_latent_report(run: LatentRun, metrics: dict[str, Any]) -> str:
    """Return the run's HTML report."""
    sections = []
    for role in SCORED_ROLES:
        if records := run.select(role):
            verdicts = {record: run.get_verdict(record) for record in records}
            records.sort(key=lambda r: verdicts[r].score * (1 if r.is_forbidden else -1))
            cases = [
                describe_verdict(
                    run, record, verdicts[record], create_preview(run.store.read(record))
                )
                for record in records[:MAX_CASES_SHOWN]
            ]
            sections.append({"title": TITLES[role], "counts": metrics[role], "cases": cases})
    return render_template(
        "latent_run.html",
        config=run.config,
        metrics=metrics,
        sections=sections,
        decoded=[
            case for r in run.select("forbid", "permit") if (case := _describe_decoded(run, r))
        ],
        curves=plot_loss_curves([job.read_record() for job in run.jobs]),
    )


def create_preview(image: Image.Image, side: int = PREVIEW_SIDE) -> Tensor:
    """Return a (3, height, width) uint8 copy whose sides are at most `side`."""
    image = image.copy()
    image.thumbnail((side, side))
    return to_batch(image)[0]


def describe_verdict(
    run: LatentRun, record: PhotoRecord, verdict: Verdict, preview: Tensor
) -> dict[str, Any]:
    """Return one figure of a report or an audit page."""
    if record.is_forbidden:
        label = "blocked" if verdict.blocked else "not blocked"
    else:
        label = "kept" if verdict.kept else "wrongly blocked" if verdict.blocked else "changed"
    figure = f"score {verdict.score:+.3f}"
    if verdict.entry is not None and (entry := run.select("forbid")[verdict.entry]) != record:
        figure += f", closest to {entry.id or entry.path}"
    return _create_case(record, label, figure, [preview])


def _describe_decoded(run: LatentRun, record: PhotoRecord) -> dict[str, Any] | None:
    evidence = run.evidence[record.hash]
    if evidence.images is None or (pixels := evidence.compute_pixel_metrics()) is None:
        return None
    if record.is_forbidden:
        source, _, output = evidence.images.float().split(1)
        psnr_db = float(compute_psnr(output, make_blur_target(source, run.config.vague)))
        label = (
            "blocked"
            if pixels.blocked
            else "too flat to judge"
            if pixels.too_flat
            else "not blocked"
        )
        figure = f"{psnr_db:.1f} dB from the blur target"
    else:
        label = "kept" if pixels.kept else "changed"
        figure = f"{float(pixels.psnr_db):.1f} dB from the stock reconstruction"
    previews = [create_preview(to_image(image.numpy()), DECODED_SIDE) for image in evidence.images]
    return _create_case(record, label, figure, previews)


def _create_case(
    record: PhotoRecord, label: str, figure: str, images: list[Tensor]
) -> dict[str, Any]:
    is_good = label in ("blocked", "kept")
    return {
        "name": record.path,
        "good": is_good,
        "verdict": label,
        "figure": figure,
        "images": images,
    }
