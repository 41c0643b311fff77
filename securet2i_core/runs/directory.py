"""The run directory: writing it and reading it back.

Only `protected/` may be shipped, and follows the umask. Everything else is for the owner alone."""

import shutil
from dataclasses import asdict
from itertools import count
from typing import Any

from upath import UPath

from securet2i_core.config.loader import read_yaml, to_yaml, validate_config
from securet2i_core.config.schema import IMAGE_LIST_KEYS, Config
from securet2i_core.data.dataset import SCORED_SPLITS, ImageDataset, ImageRecord
from securet2i_core.editors.reference import EditorRef
from securet2i_core.networks.weights import load_tensors, save_tensors
from securet2i_core.preparation.inputs import RunInputs
from securet2i_core.recipes.runner import ProtectionResult
from securet2i_core.runs.report import render_run_report
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.output_directory import OutputDirectory

METRICS_FILE = "metrics.json"
PIXELS_FILE = "pixels.safetensors"
PHOTO_PREFIX = "photo/"
PROTECTED_DIRECTORY, REJECTED_DIRECTORY = "protected", "rejected"


class RunDirectory(OutputDirectory):
    def __init__(self, path: UPath) -> None:
        super().__init__(path, METRICS_FILE)

    @classmethod
    def find_unfinished(cls, name: str) -> RunDirectory:
        """Returns the first of `name`, `name-2`, ... that is new or was interrupted."""
        runs = (cls(storage.resolve_path(f"{name}-{n}" if n > 1 else name)) for n in count(1))
        return next(run for run in runs if not run.completion_file.exists())

    @property
    def model_directory(self) -> UPath:
        """`protected/`, or `rejected/` if the trained model failed verification."""
        rejected = self.path / REJECTED_DIRECTORY
        return rejected if rejected.is_dir() else self.path / PROTECTED_DIRECTORY

    def write_config(self, config: Config) -> None:
        storage.write_file(self.path / "config.yaml", to_yaml(_redact_paths(config)), private=True)

    def write_contents(self, result: ProtectionResult) -> None:
        """Writes everything but the config, the report and the metrics."""
        run_inputs, state = result.run_inputs, self.path / "state"
        with storage.atomic_directory(self.path / "editor", private=True) as directory:
            run_inputs.editor.load().save(directory)
        self._write_model(result.protected, is_rejected=bool(result.get_unprotected_names()))
        images = run_inputs.dataset + run_inputs.anchors
        storage.create_private_directory(state)
        with storage.atomic_directory(state / "pixels", private=True) as directory:
            tensors = {"latents": run_inputs.latents, "edits": run_inputs.edits}
            tensors |= {"inputs": images.inputs, "outputs": result.outputs}
            tensors |= {PHOTO_PREFIX + key: photo for key, photo in images.photos.items()}
            save_tensors(tensors, directory / PIXELS_FILE)
        for name, artifact in result.artifacts.items():
            storage.copy_directory(artifact, state / name, private=True)
        manifest = {"images": [asdict(record) for record in images.records]}
        storage.write_record(self.path / "manifest.json", manifest, private=True)

    def finish(self, result: ProtectionResult, metrics: dict[str, Any]) -> None:
        report = render_run_report(result, metrics)
        storage.write_file(self.path / "report.html", report, private=True)
        storage.write_record(self.completion_file, metrics, private=True)

    def read_metrics(self, required_keys: tuple[str, ...] = ()) -> dict[str, Any]:
        if not self.completion_file.exists():
            raise UserError(f"{self.path}: not a finished run directory (it has no {METRICS_FILE})")
        return storage.read_record(self.completion_file, required_keys)

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        storage.write_record(self.completion_file, self.read_metrics() | metrics, private=True)

    def read_result(self) -> ProtectionResult:
        """Reads the run back. It needs none of the original image files."""
        metrics = self.read_metrics(("scoring_seed", "editor", "parts", "rounds"))
        state = self.path / "state"
        tensors = load_tensors(storage.fetch_directory(state / "pixels") / PIXELS_FILE)
        if missing_names := {"inputs", "latents", "edits", "outputs"} - tensors.keys():
            raise UserError(f"{state / 'pixels'}: damaged: {min(missing_names)} is missing")
        photos = {
            name.removeprefix(PHOTO_PREFIX): photo
            for name, photo in tensors.items()
            if name.startswith(PHOTO_PREFIX)
        }
        images = ImageDataset(self._read_records(len(tensors["inputs"])), tensors["inputs"], photos)
        run_inputs = RunInputs(
            config=validate_config(Config, read_yaml(self.path / "config.yaml")),
            editor=EditorRef.from_directory(self.path / "editor"),
            dataset=images.select_splits(*SCORED_SPLITS),
            anchors=images.select_splits("anchor"),
            latents=tensors["latents"],
            edits=tensors["edits"],
            scoring_seed=metrics["scoring_seed"],
            jobs=[],
            editor_check=metrics["editor"],
        )
        artifacts = {name: state / name for name in metrics["parts"]}
        model = EditorRef.from_directory(self.model_directory)
        return ProtectionResult(
            run_inputs, model, tensors["outputs"], [], artifacts, metrics["rounds"]
        )

    def _write_model(self, model: EditorRef, is_rejected: bool) -> None:
        for name in (PROTECTED_DIRECTORY, REJECTED_DIRECTORY):  # Left by an interrupted attempt.
            storage.remove_path(self.path / name)
        target = self.path / (REJECTED_DIRECTORY if is_rejected else PROTECTED_DIRECTORY)
        with storage.atomic_directory(target, private=is_rejected) as directory:
            source = storage.fetch_directory(model.directory)
            shutil.copytree(source, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
            model.metadata.replace(protected=not is_rejected, rejected=is_rejected).write(directory)

    def _read_records(self, expected_count: int) -> list[ImageRecord]:
        file = self.path / "manifest.json"
        try:
            records = [
                ImageRecord(**row) for row in storage.read_record(file, ("images",))["images"]
            ]
        except TypeError as error:
            raise UserError(f"{file}: damaged: {error}") from None
        if len(records) != expected_count:
            raise UserError(f"{file}: damaged: lists {len(records)} images, not {expected_count}")
        return records


def summarize_result(result: ProtectionResult) -> dict[str, Any]:
    """Returns the content of `METRICS_FILE`, apart from the timings and the MLflow ids."""
    seconds: dict[str, float] = {}
    for job in result.jobs:
        seconds[job.name] = round(seconds.get(job.name, 0) + job.read_record()["seconds"], 1)
    return {
        **result.get_counts(),
        "unprotected": result.get_unprotected_names(),
        "editor": result.run_inputs.editor_check,
        "rounds": result.rounds,
        "training_seconds": seconds,
        "scoring_seed": result.run_inputs.scoring_seed,
        "parts": sorted(result.artifacts),
        "weights": result.protected.weights_hash,
    }


def _redact_paths(config: Config) -> Config:
    """Removes the credentials from the URLs of the image lists."""
    lists = {
        key: [storage.format_path(storage.resolve_path(source)) for source in getattr(config, key)]
        for key in IMAGE_LIST_KEYS
    }
    return config.replace(**lists)
