"""What the commands ask of a route. A route is a module with these functions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from PIL import Image
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.editors.request import EditRequest, FileEditRequest
from securet2i_core.training.executor import Executor
from securet2i_core.utils.timer import PhaseTimer

if TYPE_CHECKING:
    from securet2i_core.evaluation.audit.checks import Check
    from securet2i_core.runs.directory import RunDirectory

type Metrics = dict[str, Any]
type TrialScorer = Callable[[Executor, Config, UPath], dict[str, float]]
"""Trains with a config in a work directory, and returns the sweep's scores."""


@dataclass(frozen=True)
class WrittenRun:
    """A run whose model and state are on disk."""

    metrics: Metrics
    finish: Callable[[Metrics], None]
    """Takes the complete metrics, and writes the report and then those."""


@dataclass(frozen=True)
class RunPlan:
    """A validated request for a new run."""

    config: Config
    execute: Callable[[Executor, RunDirectory, PhaseTimer], WrittenRun]
    is_short: bool = False
    """Whether it trains nothing and encodes so few images that starting workers would slow it."""


@dataclass(frozen=True)
class SweepPlan:
    """A validated request for a sweep."""

    config: Config
    prepare: Callable[[Executor, UPath], tuple[TrialScorer, str]]
    """Does what the trials share. Returns their scorer, and a hash of its inputs."""


@dataclass(frozen=True)
class ImageCheck:
    """What a run's model does to one image."""

    path: str
    blocked: bool
    score: float
    """Positive for a match."""
    match: str | None
    """The path of the forbidden image that it matches."""
    id: str | None = None
    """That entry's id, if its list had one."""


class OpenRun(Protocol):
    """A finished run, read back."""

    @property
    def config(self) -> Config: ...

    def audit(self, executor: Executor, config: Config) -> list[Check]: ...

    def evaluate(self, executor: Executor, config: Config) -> Metrics: ...

    def check_images(self, paths: Sequence[UPath]) -> Iterator[ImageCheck]: ...

    def export(self, file: UPath) -> None:
        """Write the protected network as one file in the original layout."""


class RunRoute(Protocol):
    def plan_protection(self, config: Config) -> RunPlan: ...

    def plan_update(
        self, source: RunDirectory, add: Sequence[str], revoke: Sequence[str]
    ) -> RunPlan: ...

    def plan_sweep(self, config: Config) -> SweepPlan: ...

    def open_run(self, run_directory: RunDirectory) -> OpenRun: ...


class ImageEditor(Protocol):
    def edit_image(self, image: Image.Image, request: EditRequest) -> Image.Image:
        """Edit an RGB image of any size. A mask is (1, 1, height, width), at the image's size.
        Threads may call this concurrently."""


class ModelRoute(Protocol):
    def load_image_editor(self, model_directory: UPath) -> ImageEditor: ...

    def edit_files(self, model_directory: UPath, request: FileEditRequest) -> list[UPath]: ...
