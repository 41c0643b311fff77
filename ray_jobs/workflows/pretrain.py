"""The `pretrain` command: trains a copy descriptor on Ray Train."""

from collections.abc import Sequence

from upath import UPath

from ray_jobs.runtime.executor import open_ray_executor
from securet2i_core.config.schema import PretrainConfig
from securet2i_core.descriptor.checkpoint import DESCRIPTOR_FILE
from securet2i_core.descriptor.pretraining import create_pretraining_job
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.output_directory import OutputDirectory


def pretrain_descriptor(
    sources: Sequence[str], config: PretrainConfig, output_file: UPath
) -> list[float]:
    """Write the descriptor to `output_file`, and return the loss of each update.

    Checkpoints are kept in a directory beside the file until it is written, so repeating an
    interrupted command resumes it."""
    if output_file.exists():
        raise UserError(f"{output_file}: already exists; choose another --out")
    state = OutputDirectory(output_file.with_name(f"{output_file.name}.partial"), DESCRIPTOR_FILE)
    with state.acquire_lock():
        job = create_pretraining_job(sources, config, state.work_directory)
        with open_ray_executor(config, state.work_directory) as executor:
            executor.fit([job])
        storage.write_file(output_file, (job.output_directory / DESCRIPTOR_FILE).read_bytes())
        loss_history: list[float] = job.read_record()["curve"]
    storage.remove_path(state.path)
    return loss_history
