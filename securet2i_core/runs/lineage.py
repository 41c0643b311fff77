"""How a run's forbid list differs from its parent run's."""

import hashlib
from collections.abc import Iterable
from typing import Any

from securet2i_core.runs.directory import RunDirectory
from securet2i_core.utils import storage

MANIFEST_FILE = "manifest.json"


def record_lineage(run_directory: RunDirectory, parent: RunDirectory | None) -> dict[str, Any]:
    """Add the added and revoked entries to the run's private manifest.

    Returns their counts, the parent's MLflow run and the list's digest, none of which names an
    image."""
    manifest = storage.read_record(run_directory.path / MANIFEST_FILE)
    current = _index_forbidden(manifest["images"])
    previous = _index_forbidden(
        storage.read_record(parent.path / MANIFEST_FILE)["images"] if parent else []
    )
    changes = {
        "added": [record for digest, record in current.items() if digest not in previous],
        "revoked": [record for digest, record in previous.items() if digest not in current],
    }
    storage.write_record(run_directory.path / MANIFEST_FILE, manifest | changes, private=True)
    return {
        "parent": parent.read_metrics()["mlflow"]["run_id"] if parent else None,
        **{name: len(records) for name, records in changes.items()},
        "list_digest": hashlib.sha256(" ".join(["forbid", *sorted(current)]).encode()).hexdigest(),
    }


def _index_forbidden(records: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {record["hash"]: record for record in records if record["role"] == "forbid"}
