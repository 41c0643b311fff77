"""The arguments of one edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from upath import UPath


@dataclass(frozen=True)
class EditRequest:
    """Everything besides the images and the model that determines an edit."""

    seed: int = 0
    """Seeds the sampler's noise."""
    prompt: str | None = None
    """The text that conditions the edit, for an editor that accepts one."""
    mask: Tensor | None = None
    """Boolean, (batch or 1, 1, height, width): True where the edit may change the image."""
    latents: Tensor | None = None
    """The images' precomputed latents. An editor whose encoding is stochastic ignores them."""
    run_safety_checker: bool = True
    """False for scoring, where an image that the checker blanks must not count as blocked."""


@dataclass(frozen=True)
class FileEditRequest:
    """The arguments of the `edit` command, besides the model."""

    sources: Sequence[str]
    output_directory: UPath
    seed: int
    settings: dict[str, Any]
    """Overrides of the model's `sampling` keys."""
    prompt: str | None
    mask_file: UPath | None
    overwrite: bool = False
    """Whether files that `edit` did not write may be replaced."""

    @property
    def protected_paths(self) -> list[UPath]:
        """The inputs, besides the images, that must not be replaced."""
        return [] if self.mask_file is None else [self.mask_file]
