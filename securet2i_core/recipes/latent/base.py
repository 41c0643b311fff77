"""The interface of a way to protect an encoder."""

from abc import ABC, abstractmethod
from functools import cached_property

from diffusers import AutoencoderKL
from upath import UPath

from securet2i_core.data.photos import PhotoRecord
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.training.executor import Executor


class LatentRecipe(ABC):
    max_rounds = 1
    """How often to build and verify before giving up."""

    def __init__(self, run: LatentRun, work_directory: UPath) -> None:
        self.run, self.work_directory = run, work_directory

    @cached_property
    def descriptor_directory(self) -> UPath | None:
        """The directory of the descriptor whose outputs `build` needs as evidence."""
        return None

    @abstractmethod
    def build(self, executor: Executor) -> AutoencoderKL:
        """Return the protected VAE, and record its parts and jobs in the run."""

    def is_measurement_current(self, record: PhotoRecord) -> bool:
        """Return whether an earlier measurement of `record` must hold for the last VAE built."""
        return False
