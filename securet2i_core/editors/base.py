"""The editor interface, and the metadata that is stored with an editor's weights."""

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from pydantic import Field
from torch import Tensor, nn
from upath import UPath

from securet2i_core.config.schema import ConfigModel, EditorName, PositiveCount, SamplingConfig
from securet2i_core.editors.request import EditRequest
from securet2i_core.ops.pixels import to_pixels
from securet2i_core.utils import storage
from securet2i_core.utils.errors import DivergedError

METADATA_FILE = "securet2i.json"


class EditorMetadata(ConfigModel):
    """The content of a model directory's `METADATA_FILE`."""

    editor: EditorName
    source: str | None = None
    target: str | None = None
    """The text of the learned edit. None for an editor that takes a prompt with each request."""
    clip_model: str | None = None
    """For an editor that samples with CLIP guidance."""
    sampling: SamplingConfig
    reference_steps: PositiveCount | None = None
    """The step count at which Asyrp's shift has unit scale. Default: `sampling.train_steps`."""
    verified_ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Bounds of sampling settings that were measured to keep the forbidden images blocked."""
    protected: bool = False
    rejected: bool = False
    """Whether the model was trained for protection and failed verification."""

    def write(self, directory: Path) -> None:
        pinned = self.replace(reference_steps=self.reference_steps or self.sampling.train_steps)
        storage.write_record(UPath(directory / METADATA_FILE), pinned.model_dump())


class Editor(nn.Module, ABC):
    """An image editor. `edit` does not change it, so threads may share one instance."""

    metadata: EditorMetadata

    @classmethod
    @abstractmethod
    def load(cls, metadata: EditorMetadata, directory: Path) -> Self:
        """Loads the weights in `directory`, frozen and on the current device."""

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Writes the weights and the metadata."""

    @abstractmethod
    def edit(self, pixels: Tensor, request: EditRequest) -> Tensor:
        """Edits uint8 images, (batch, 3, size, size), and returns the same shape on the CPU.

        If the editor takes a prompt or a mask and `request` has none, each image is given a
        scoring one, sampled from the seed and its pixels."""

    @property
    @abstractmethod
    def protected_module(self) -> nn.Module:
        """The network whose weights hold the protection."""

    def with_metadata(self, metadata: EditorMetadata) -> Self:
        """Returns an editor that shares these weights and has other settings."""
        editor = copy.copy(self)
        editor.metadata = metadata
        return editor


def quantize_outputs(outputs: Tensor) -> Tensor:
    """Converts outputs in [-1, 1] to uint8. NaN would become black, so it is an error."""
    if not outputs.isfinite().all():
        raise DivergedError(
            "the model's output contains NaN or infinite values; its weights are damaged, or a "
            "sampling setting is too large"
        )
    return to_pixels(outputs)
