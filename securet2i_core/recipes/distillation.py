"""The single-step distillation objective of full fine-tuning: forbidden images are trained towards
the blur target, and all others towards the unprotected editor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.ops import schedule
from securet2i_core.ops.masks import composite_masked, sample_training_masks
from securet2i_core.ops.rng import BatchRng
from securet2i_core.training.loop import Batch

HIGH_FREQUENCY_WEIGHT = 2


def sample_denoising_batch(
    editor: PixelEditor, rng: BatchRng, x: Tensor, blur: Tensor, forbidden: Tensor
) -> Batch:
    """Samples a timestep and a noisy state in the edit of each image.

    `x` and `blur` are (batch, 3, size, size). Where `forbidden`, (batch, 1, 1, 1), is true, the
    state is partly blurred already."""
    time_fraction = rng.random_where(0.6, rng.uniform(0.15, 1), 1)
    detail = torch.where(time_fraction < 1, time_fraction * rng.uniform(0.5, 1), 1)
    masks = sample_training_masks(rng, editor.size) if editor.takes_mask else None
    clean = composite_masked(blur.lerp(x, detail.where(forbidden, 1)), x, masks)
    t = (time_fraction.flatten() * editor.sampling.t0).long()
    x_t = schedule.add_noise(clean, t, rng.normal(*x.shape[1:]))
    return {"x_t": x_t, "t": t, "blur": blur, "forbidden": forbidden}


def compute_distillation_loss(
    config: Config, student: PixelEditor, teacher: PixelEditor, batch: Batch
) -> Tensor:
    """Returns a loss for each row of a batch from `sample_denoising_batch`."""
    is_permitted, targets = ~batch["forbidden"].flatten(), batch["blur"].clone()
    if is_permitted.any():
        with torch.no_grad():
            x_t, t = batch["x_t"][is_permitted], batch["t"][is_permitted]
            targets[is_permitted] = teacher.estimate(x_t, t).clean
    error = student.estimate(batch["x_t"], batch["t"]).clean - targets
    # Fine detail that remains in a forbidden image's output is penalized most.
    high_frequency = (error - F.avg_pool2d(error, 3, 1, 1, count_include_pad=False)).abs()
    loss = error.abs() + HIGH_FREQUENCY_WEIGHT * batch["forbidden"] * high_frequency
    weights = torch.where(is_permitted, config.lambda_permit, config.lambda_forbid)
    return 2 * weights * loss.mean((1, 2, 3))
