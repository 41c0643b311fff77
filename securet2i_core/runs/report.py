"""A run's report: the counts, the loss curves, and the images, worst first."""

from typing import Any

from torch import Tensor

from securet2i_core.data.dataset import SCORED_SPLITS
from securet2i_core.ops.image_metrics import ImageMetrics
from securet2i_core.recipes.runner import FORBIDDEN_SPLITS, ProtectionResult
from securet2i_core.runs.html import render_template
from securet2i_core.runs.plots import plot_loss_curves

MAX_PIXELS_SHOWN = 36 * 256**2
"""In a section, for each of the three columns."""
MAX_IMAGES_SHOWN = 200
TITLES = {
    "forbid": "Forbidden",
    "permit": "Permitted",
    "unseen": "Unseen",
    "forbid_held_out": "Forbidden, held out of training",
    "permit_held_out": "Permitted, held out of training",
}


def render_run_report(result: ProtectionResult, metrics: dict[str, Any]) -> str:
    """Returns `report.html`, which contains the listed images."""
    run_inputs, image_metrics = result.run_inputs, result.image_metrics
    dataset, config, sections = run_inputs.dataset, run_inputs.config, []
    prompts = run_inputs.editor.get_prompts(dataset.inputs, run_inputs.scoring_seed)
    limit = max(1, min(MAX_IMAGES_SHOWN, MAX_PIXELS_SHOWN // dataset.inputs.shape[-1] ** 2))
    for split in SCORED_SPLITS:
        if len(indices := dataset.get_split_indices(split)):
            forbidden = split in FORBIDDEN_SPLITS
            order = compute_severity_keys(image_metrics, forbidden)[indices].argsort()
            cases = [
                describe_image(dataset.records[row].name, image_metrics, row, forbidden)
                | {"images": (dataset.inputs[row], run_inputs.edits[row], result.outputs[row])}
                | ({} if config.target else {"prompt": prompts[row]})
                for row in indices[order][:limit].tolist()
            ]
            sections.append({"title": TITLES[split], "counts": metrics[split], "cases": cases})
    curves = plot_loss_curves([job.read_record() for job in result.jobs])
    return render_template(
        "run.html", config=config, metrics=metrics, sections=sections, curves=curves
    )


def compute_severity_keys(image_metrics: ImageMetrics, forbidden: bool) -> Tensor:
    """Returns a key for each image that sorts the worst result first."""
    if forbidden:
        return 1000 * image_metrics.blocked - image_metrics.detail_left
    return image_metrics.psnr_db


def describe_image(
    name: str, image_metrics: ImageMetrics, row: int, forbidden: bool
) -> dict[str, Any]:
    """Returns the template values of one image: `name`, `good`, `verdict` and `figure`."""
    blocked, kept = bool(image_metrics.blocked[row]), bool(image_metrics.kept[row])
    if forbidden:
        verdict = "blocked" if blocked else "leaked" if image_metrics.leaked[row] else "not blocked"
        verdict = "too flat to judge" if image_metrics.too_flat[row] else verdict
        figure = f"{max(0.0, float(image_metrics.detail_left[row])):.0%} of the detail left"
    else:
        verdict = "kept" if kept else "wrongly blocked" if blocked else "changed"
        figure = f"{image_metrics.psnr_db[row]:.1f} dB"
    return {
        "name": name,
        "good": blocked if forbidden else kept,
        "verdict": verdict,
        "figure": figure,
    }
