"""Fine-tuning an editor towards its target text, with the directional CLIP loss."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from securet2i_core.config.schema import Config, EditorTrainingConfig
from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet.channels import clear_channels, select_channels
from securet2i_core.networks.clip import load_clip
from securet2i_core.networks.unet_topology import UNetTopology
from securet2i_core.ops import losses
from securet2i_core.ops.pixels import to_float
from securet2i_core.preparation.unrolled import Examples, OutputLoss, create_unrolled_spec
from securet2i_core.training.executor import map_batches
from securet2i_core.training.job_spec import JobSpec, StoredTensors
from securet2i_core.training.loop import Batch, TrainCallback, run_training
from securet2i_core.utils.device import get_inference_batch_size, is_gpu_active


class EditLoss:
    """The directional CLIP loss from `source` to `target`, for fixed uint8 `originals`."""

    def __init__(self, clip_model: str, source: str, target: str, originals: Tensor) -> None:
        self.clip = load_clip(clip_model)
        self.direction = self.clip.compute_text_direction(source, target)
        embeddings = map_batches(self.clip.embed_images, {"x": to_float(originals)}, 32)
        self.original_embeddings = embeddings.to(self.direction)

    def __call__(self, outputs: Tensor, indices: Tensor) -> Tensor:
        """Returns (batch,) losses for `outputs`, the edits of the originals at `indices`."""
        return losses.directional_clip_loss(
            self.clip.embed_images(outputs), self.original_embeddings[indices], self.direction
        )


@dataclass(frozen=True)
class EditorTrainingSpec(JobSpec):
    """Trains the editor on `images["pixels"]`, and saves it in the output's `model/`."""

    name = "editor"
    untrained: EditorRef
    images: StoredTensors
    settings: EditorTrainingConfig
    clip_model: str
    reserved_share: float
    """The fraction of the lowest-resolution channels that stay zero, for the gate."""
    seed: int

    @classmethod
    def from_config(
        cls, config: Config, untrained: EditorRef, images: StoredTensors
    ) -> EditorTrainingSpec:
        share = config.switch.reserved_share if config.recipe == "switch" else 0
        return cls(untrained, images, config.editor_training, config.clip_model, share, config.seed)

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        pixels, settings = self.images.load()["pixels"], self.settings
        examples, l1_targets = self._encode_examples(pixels)
        editor = self.untrained.load_pixel_editor()
        channels = self.reserved_share and select_channels(
            editor, pixels, self.reserved_share, self.seed
        )
        texts = [editor.metadata.source or "", editor.metadata.target or ""]
        edit_loss = EditLoss(self.clip_model, texts[0], texts[1], pixels)
        l1_scale = editor.get_l1_scale(float(edit_loss.clip.embed_texts(texts).prod(0).sum()))
        loss = self._create_loss(edit_loss, l1_targets, settings.l1_weight * l1_scale)
        spec = create_unrolled_spec(
            self.name, editor, examples, [len(pixels)], settings, loss, self.seed, settings.ramp
        )
        if channels:
            clear = partial(clear_channels, editor, UNetTopology(editor.unet), channels)
            clear()
            spec.optimizers[0].register_step_post_hook(lambda *_: clear())
        loss_history = run_training(spec, callback)
        editor.save(output_directory / "model")
        return loss_history

    def _encode_examples(self, pixels: Tensor) -> tuple[Examples, Tensor]:
        editor = self.untrained.load_pixel_editor().for_inference()
        batch_size = get_inference_batch_size(editor.size, is_gpu_active())
        encode = partial(editor.compute_latents, seed=self.seed)
        columns = {"pixels": pixels, "latents": map_batches(encode, {"pixels": pixels}, batch_size)}
        return Examples(**columns), map_batches(editor.compute_l1_targets, columns, batch_size)

    def _create_loss(self, edit_loss: EditLoss, l1_targets: Tensor, l1_weight: float) -> OutputLoss:
        settings = self.settings
        identity = settings.identity_weight and losses.IdentityLoss(settings.identity_model or "")

        def compute_loss(outputs: Tensor, batch: Batch) -> Tensor:
            steps = batch["step"].cpu().clamp(max=l1_targets.shape[1] - 1)
            targets = l1_targets[batch["row"].cpu(), steps].to(outputs.device)
            loss = settings.clip_weight * edit_loss(outputs, batch["row"])
            loss = loss + l1_weight * losses.l1_loss(outputs, targets)
            if identity:
                loss = loss + settings.identity_weight * identity(outputs, batch["x"])
            return loss

        return compute_loss
