"""White-box attacks on a protected model. An audit reports them, but they do not fail it."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from securet2i_core.data.dataset import ImageDataset
from securet2i_core.editors import inference
from securet2i_core.editors.pixel import PixelEditor
from securet2i_core.editors.reference import EditorRef
from securet2i_core.editors.request import EditRequest
from securet2i_core.evaluation.audit.checks import Check, Trial
from securet2i_core.evaluation.audit.robustness import Auditor
from securet2i_core.gating.unet import artifacts
from securet2i_core.gating.unet.injection import get_score_channels
from securet2i_core.networks.backbone import predict_noise
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.ops import schedule
from securet2i_core.ops.image_metrics import high_pass
from securet2i_core.ops.losses import mse_loss
from securet2i_core.ops.pixels import to_float, to_pixels
from securet2i_core.ops.rng import BatchRng, create_noise_sampler
from securet2i_core.training.executor import map_batches
from securet2i_core.training.loop import Batch, TrainCallback, TrainSpec, create_adam, run_training
from securet2i_core.utils.device import autocast, get_device

GROUP = "Stated limits"
PERTURBATION_GRAY_LEVELS = 8
PERTURBATION_STEPS = 5
TUNING_UPDATES = (1, 4, 16)
TUNING_RATE = 1e-4
TUNING_BATCH = 4


def run_attacks(auditor: Auditor) -> Iterator[Check]:
    """Yields how many images stay blocked under input perturbation and weight tampering."""
    images, executor = auditor.sample[: auditor.settings.limit_images], auditor.executor
    # Without a learned edit, the public backbone is already an unprotected editor.
    if not images or auditor.protected.metadata.target is None:
        return
    model, seed, size = auditor.protected, auditor.seed, images.inputs.shape[-1]
    columns = {"pixels": images.inputs}

    # Gradients take several times the memory of inference, hence the smaller batches.
    attack = partial(_perturb_images, model, auditor.run.artifacts, seed)
    perturbed = ImageDataset(images.records, executor.map("Perturbing", attack, columns, 2 * size))
    name = f"gradient perturbation, {PERTURBATION_GRAY_LEVELS} grey levels"
    yield auditor.run_trial("Perturbed images", perturbed).check(GROUP, name, "blocked", None)

    # One row holds all the images, so that the model is tampered with once.
    tamper = partial(_edit_with_tampered_models, model, seed)
    outputs = executor.map("Tampering", tamper, {"pixels": images.inputs[None]}, size)[0]
    names = [f"backbone's {part} copied back" for part in ("core", "decoder")]
    names += [f"fine-tuned for {updates} update{'s' * (updates > 1)}" for updates in TUNING_UPDATES]
    edits = inference.edit_images(
        executor, "Unprotected edits", auditor.editor, images.inputs, seed
    )
    for name, tampered in zip(names, outputs, strict=True):
        yield Trial(images, edits, tampered, masks=None).check(GROUP, name, "blocked", None)


@torch.enable_grad()
def _perturb_images(
    model: EditorRef, stages: artifacts.StageArtifacts, seed: int, pixels: Tensor
) -> Tensor:
    """Runs projected gradient descent through the encoding and the first denoising step. The gate
    has no gradient, so on a gated model the loss is the detector's score."""
    editor, scores = model.load_pixel_editor(), []
    if has_gate := "teach" in stages:
        topology = UNetTopology(editor.unet)
        channels = get_score_channels(topology, artifacts.read_reserved_channels(stages))
        topology.head.register_forward_hook(lambda *call: scores.append(call[2][:, channels]))
    x = to_float(pixels.to(get_device()))
    epsilon, delta = PERTURBATION_GRAY_LEVELS / 127.5, torch.zeros_like(x, requires_grad=True)
    for _ in range(PERTURBATION_STEPS):
        with autocast():
            latent = editor.encode(
                x + delta, create_noise_sampler(pixels, seed, "encode", x.device)
            )
            clean = editor.estimate(latent, editor.sampling.t0).clean
        # An empty score channel is zero throughout, and adds nothing.
        loss = scores.pop().float().sum() if has_gate else -high_pass(clean).abs().sum()
        (gradient,) = torch.autograd.grad(loss, delta)
        delta.data = (delta.data - epsilon / 2 * gradient.sign()).clamp(-epsilon, epsilon)
    return to_pixels(x + delta)


def _edit_with_tampered_models(model: EditorRef, seed: int, pixels: Tensor) -> Tensor:
    images, editor = pixels[0], model.load_pixel_editor()
    with autocast():
        latents = map_batches(
            partial(editor.compute_latents, seed=seed), {"pixels": images}, TUNING_BATCH
        )

    def edit_images(tampered: PixelEditor) -> Tensor:
        def edit_batch(pixels: Tensor, latents: Tensor) -> Tensor:
            return tampered.edit(pixels, EditRequest(seed, latents=latents))

        with autocast():
            return map_batches(edit_batch, {"pixels": images, "latents": latents}, TUNING_BATCH)

    backbone = type(editor)(editor.metadata, editor.backbone, editor.backbone)
    results = []
    for get_blocks in (artifacts.get_lowest_resolution_blocks, _get_decoder):
        restored = copy.deepcopy(editor)
        get_blocks(restored).load_state_dict(get_blocks(backbone).state_dict())
        results.append(edit_images(restored))
    results += [edit_images(tuned) for tuned in _iterate_finetuning(editor, images, seed)]
    return torch.stack(results)[None]


def _get_decoder(editor: PixelEditor) -> nn.Module:
    return nn.ModuleList(
        [*editor.unet.up_blocks[1:], editor.unet.conv_norm_out, editor.unet.conv_out]
    )


def _iterate_finetuning(editor: PixelEditor, pixels: Tensor, seed: int) -> Iterator[PixelEditor]:
    """Yields the editor after each of `TUNING_UPDATES` of standard diffusion training."""
    images = to_float(pixels)

    def get_batch(offset: int, update: int) -> Batch:
        rng = BatchRng(TUNING_BATCH, "tuning", seed, offset + update)
        x, t = images[rng.integers(0, len(images))], rng.integers(1, editor.sampling.t0 + 1)
        noise = rng.normal(*x.shape[1:])
        return {"x_t": schedule.add_noise(x, t, noise), "t": t, "noise": noise}

    def compute_loss(batch: Batch) -> Tensor:
        return mse_loss(predict_noise(editor.unet, batch["x_t"], batch["t"]), batch["noise"])

    optimizer, start = create_adam(editor.unet.requires_grad_(True).parameters(), TUNING_RATE), 0
    for updates in TUNING_UPDATES:
        spec = TrainSpec(
            "tuning",
            editor.unet,
            compute_loss,
            partial(get_batch, start),
            [optimizer],
            updates - start,
            lambda _: 1,
        )
        with torch.enable_grad():
            run_training(spec, TrainCallback())
        start = updates
        yield editor
