"""Writing a latent run into its run directory, and reading it back."""

import shutil
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from upath import UPath

from securet2i_core.config.loader import read_yaml, validate_config
from securet2i_core.config.schema import Config
from securet2i_core.data.photos import PhotoRecord, PhotoStore
from securet2i_core.editors.latent import LatentMetadata
from securet2i_core.gating.vae.artifacts import GateArtifacts
from securet2i_core.gating.vae.templates import Templates
from securet2i_core.networks.vae_backbone import (
    PIPELINE_INDEX,
    VAE_DIRECTORY,
    StoredVae,
    VaeBackbone,
    copy_other_components,
    save_vae,
)
from securet2i_core.networks.weights import hash_directory, load_tensors, save_tensors
from securet2i_core.recipes.latent.evidence import load_evidence, save_evidence
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.runs.directory import PROTECTED_DIRECTORY, REJECTED_DIRECTORY, RunDirectory
from securet2i_core.runs.lineage import MANIFEST_FILE
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

EVIDENCE_FILE = "evidence.safetensors"
TEMPLATES_FILE = "templates.safetensors"


def start_run(directory: UPath, config: Config, backbone: VaeBackbone) -> LatentRun:
    """Write the unprotected model to `directory`, and return a run with no photographs yet."""
    storage.create_private_directory(directory / "state")
    with storage.atomic_directory(directory / "editor", private=True) as staging:
        save_vae(backbone.vae, staging)
        if backbone.pipeline_directory:
            copy_other_components(backbone.pipeline_directory, staging)
        _create_metadata(config).write(UPath(staging))
    return _create_run(directory, config, [])


def write_run(run_directory: RunDirectory, run: LatentRun) -> dict[str, Any]:
    """Write the model, the state and the manifest. Return the metrics but for times and ids."""
    failures = {role: [r.path for r in run.get_failures(role)] for role in ("forbid", "permit")}
    weights_hash = _write_model(run_directory.path, run, is_rejected=any(failures.values()))
    state, parts = run_directory.path / "state", vars(run.artifacts) if run.artifacts else {}
    for name, artifact in parts.items():
        storage.copy_directory(artifact, state / name, private=True)
    with storage.atomic_directory(state / "lists", private=True) as staging:
        save_evidence({r.hash: run.evidence[r.hash] for r in run.records}, staging / EVIDENCE_FILE)
        if run.templates:
            save_tensors(vars(run.templates), staging / TEMPLATES_FILE)
    manifest = {"images": [asdict(record) for record in run.records]}
    storage.write_record(run_directory.path / MANIFEST_FILE, manifest, private=True)
    return {
        **run.get_counts(),
        "unprotected": failures["forbid"],
        "wrongly_blocked": failures["permit"],
        "editor": {"n": 0, "moved_to_target": 0, "mean_clip_gain": None},
        "rounds": run.rounds,
        "training_seconds": {job.name: round(job.read_record()["seconds"], 1) for job in run.jobs},
        "scoring_seed": run.config.seed,
        "parts": sorted(parts),
        "weights": weights_hash,
    }


def read_run(run_directory: RunDirectory) -> LatentRun:
    """Read a finished run. It needs none of the original image files."""
    path, metrics = run_directory.path, run_directory.read_metrics(("parts", "rounds"))
    try:
        records = [
            PhotoRecord(**row)
            for row in storage.read_record(path / MANIFEST_FILE, ("images",))["images"]
        ]
    except TypeError as error:
        raise UserError(f"{path / MANIFEST_FILE}: damaged: {error}") from None
    config, lists = (
        validate_config(Config, read_yaml(path / "config.yaml")),
        storage.fetch_directory(path / "state" / "lists"),
    )
    run = _create_run(path, config, records)
    run.evidence, run.rounds = load_evidence(lists / EVIDENCE_FILE), metrics["rounds"]
    run.model = StoredVae.from_directory(run_directory.model_directory)
    if metrics["parts"]:
        run.artifacts = GateArtifacts(
            *(path / "state" / field.name for field in fields(GateArtifacts))
        )
        run.templates = Templates(**load_tensors(lists / TEMPLATES_FILE))
    return run


def _write_model(directory: UPath, run: LatentRun, is_rejected: bool) -> str:
    """Return the hash of the model directory."""
    assert run.model
    for name in (PROTECTED_DIRECTORY, REJECTED_DIRECTORY):  # Left by an interrupted attempt.
        storage.remove_path(directory / name)
    target = directory / (REJECTED_DIRECTORY if is_rejected else PROTECTED_DIRECTORY)
    with storage.atomic_directory(target, private=is_rejected) as staging:
        vae_directory = storage.fetch_directory(run.model.directory / VAE_DIRECTORY)
        shutil.copytree(vae_directory, Path(staging, VAE_DIRECTORY), copy_function=shutil.copyfile)
        if (run.editor.directory / PIPELINE_INDEX).exists():
            copy_other_components(storage.fetch_directory(run.editor.directory), staging)
        metadata = _create_metadata(run.config).replace(
            protected=not is_rejected, rejected=is_rejected
        )
        metadata.write(UPath(staging))
        return hash_directory(staging)


def _create_run(directory: UPath, config: Config, records: list[PhotoRecord]) -> LatentRun:
    editor = StoredVae.from_directory(directory / "editor")
    return LatentRun(config, editor, PhotoStore(directory / "state" / "images"), records)


def _create_metadata(config: Config) -> LatentMetadata:
    assert config.resolution
    return LatentMetadata(
        resolution=config.resolution, sampling=config.sampling.replace(prompts=[])
    )
