"""The commands that read a finished run and start no Ray: `check` and `export`."""

from collections.abc import Iterator, Sequence

from upath import UPath

from securet2i_core.data.discovery import list_images
from securet2i_core.networks.weights import hash_directory
from securet2i_core.routes import get_run_route
from securet2i_core.routes.base import ImageCheck, OpenRun
from securet2i_core.runs.directory import RunDirectory
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError


def check_images(run_directory: RunDirectory, sources: Sequence[str]) -> Iterator[ImageCheck]:
    """Yield, for each image in `sources`, whether the run's model blocks it and why."""
    paths = list_images(sources)
    return _open_unchanged_run(run_directory).check_images(paths)


def export_model(run_directory: RunDirectory, file: UPath) -> None:
    """Write the run's protected VAE as one new `.safetensors` file."""
    if file.suffix != ".safetensors":
        raise UserError(f"--out: expected a name that ends in .safetensors; got {file}")
    if file.exists():
        raise UserError(f"{file}: already exists; choose another --out")
    _open_unchanged_run(run_directory).export(file)


def _open_unchanged_run(run_directory: RunDirectory) -> OpenRun:
    """The run's records describe the weights that it verified, and no others."""
    expected_hash, directory = (
        run_directory.read_metrics(("weights",))["weights"],
        run_directory.model_directory,
    )
    if hash_directory(storage.fetch_directory(directory)) != expected_hash:
        raise UserError(f"{directory}: the weights are missing, or differ from those of the run")
    return get_run_route(run_directory.path).open_run(run_directory)
