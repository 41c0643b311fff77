"""Measuring which sampler settings keep a protected model's forbidden images blocked."""

from dataclasses import replace

from torch import Tensor

from securet2i_core.editors import inference
from securet2i_core.editors.reference import EditorRef
from securet2i_core.ops.image_metrics import compute_image_metrics
from securet2i_core.preparation.inputs import RunInputs, shares_latents
from securet2i_core.training.executor import Executor

MAX_VERIFIED_IMAGES = 16


def verify_setting_ranges(
    executor: Executor, run_inputs: RunInputs, model: EditorRef, outputs: Tensor
) -> EditorRef:
    """Returns `model` with the ranges of `steps` and `eta` that `edit` will accept.

    Fewer steps give the gate less time to blur, and more noise can switch it off. Each bound is
    kept only if it blocks the forbidden images whose `outputs` have the most detail left."""
    forbid = run_inputs.dataset.get_split_indices("forbid")
    order = run_inputs.compute_metrics(outputs).detail_left[forbid].argsort(descending=True)
    indices, seed = forbid[order[:MAX_VERIFIED_IMAGES]], run_inputs.scoring_seed
    pixels, edits = run_inputs.dataset.inputs[indices], run_inputs.edits[indices]
    latents = run_inputs.latents[indices] if shares_latents(run_inputs.config) else None
    sampling, masks = model.metadata.sampling, model.get_masks(pixels, seed)

    def is_blocked(steps: int, eta: float) -> bool:
        if (steps, eta) == (sampling.steps, sampling.eta):
            return True
        variant = model.with_sampling(steps=steps, eta=eta)
        results = inference.edit_images(
            executor, "Verifying settings", variant, pixels, seed, latents
        )
        return bool(compute_image_metrics(pixels, edits, results, masks).blocked.all())

    ranges = model.editor_class.get_setting_ranges(sampling)
    min_steps, max_steps = map(int, ranges["steps"])
    if not is_blocked(min_steps, sampling.eta):
        min_steps = sampling.steps
    step_counts = sorted({min_steps, sampling.steps})
    eta_range = [
        eta if eta == sampling.eta or all(is_blocked(n, eta) for n in step_counts) else sampling.eta
        for eta in ranges["eta"]
    ]
    verified = {"steps": (min_steps, max_steps), "eta": eta_range}
    return replace(model, metadata=model.metadata.replace(verified_ranges=verified))
