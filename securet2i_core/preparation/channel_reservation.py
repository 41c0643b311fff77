"""Reserving the gate's channels in an editor that has no edit to learn."""

from dataclasses import dataclass
from pathlib import Path

from securet2i_core.editors.reference import EditorRef
from securet2i_core.gating.unet.pruning import reserve_channels
from securet2i_core.training.job_spec import JobSpec, StoredTensors
from securet2i_core.training.loop import TrainCallback


@dataclass(frozen=True)
class ChannelReservationSpec(JobSpec):
    """Prunes the backbone on `images["pixels"]`, and saves it in the output's `model/`."""

    name = "editor"
    untrained: EditorRef
    images: StoredTensors
    share: float
    sample_count: int
    seed: int

    def train(self, callback: TrainCallback, output_directory: Path) -> list[float]:
        pixels, settings = self.images.load()["pixels"], (self.share, self.sample_count, self.seed)
        return reserve_channels(self.untrained, pixels, *settings, callback, output_directory)
