"""Changing a latent run's forbid list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.discovery import list_entries, list_images
from securet2i_core.data.photos import PhotoRecord, hash_file
from securet2i_core.preparation.latent_validation import check_list_length
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError


@dataclass(frozen=True)
class ListChange:
    """A run's lists after an update."""

    config: Config
    records: list[PhotoRecord]
    new_files: dict[str, UPath]
    """The files that the run has not stored, by hash."""


def plan_list_change(before: LatentRun, add: Sequence[str], revoke: Sequence[str]) -> ListChange:
    """Revoked images join the permit list, and added ones leave it."""
    if not add and not revoke:
        raise UserError("nothing to change: give --add or --revoke")
    forbid = before.select("forbid")
    revoked = {
        record.hash: replace(record, role="permit")
        for source in revoke
        for record in _find_revoked(forbid, source)
    }
    entries = list_entries(add)
    check_list_length(before.config, len(entries))
    added, files = {}, {}
    for entry in entries:
        digest = hash_file(entry.path)
        if digest in revoked:
            raise UserError(f"{entry.path}: named by both --add and --revoke")
        added[digest], files[digest] = (
            PhotoRecord("forbid", storage.format_path(entry.path), digest, entry.id),
            entry.path,
        )
    added |= {record.hash: record for record in forbid if record.hash in added}
    records = [record for record in before.records if record.hash not in added | revoked]
    records += [*added.values(), *revoked.values()]
    paths = {role: [r.path for r in records if r.role == role] for role in ("forbid", "permit")}
    for role, names in paths.items():
        if not names:
            raise UserError(f"the {role} list would be empty")
    check_list_length(before.config, len(paths["forbid"]))
    return ListChange(before.config.replace(**paths, held_out=0), records, files)


def apply_list_change(before: LatentRun, change: ListChange, run: LatentRun) -> None:
    """Fill the new `run` with the changed lists, and with all of `before` that still holds."""
    roles = {record.hash: record.role for record in before.records}
    for record in change.records:
        file = change.new_files.get(record.hash, before.store.directory / record.hash)
        if run.store.add_content(storage.read_bytes(file)) != record.hash:
            raise UserError(f"{file}: its content has changed since it was listed")
        if roles.get(record.hash) == record.role and record.hash in before.evidence:
            run.evidence[record.hash] = before.evidence[record.hash]
    run.records, run.artifacts = change.records, before.artifacts


def _find_revoked(forbid: list[PhotoRecord], source: str) -> list[PhotoRecord]:
    """`source` names files, or an entry whose file is gone: by its recorded path or its id."""
    if found := [record for record in forbid if source == record.id]:
        return found
    by_hash, by_path = {r.hash: r for r in forbid}, {r.path: r for r in forbid}
    location = storage.resolve_path(source)
    if not location.exists() and (
        found := [r for r in forbid if r.path.startswith(f"{location}/")]
    ):
        return found
    for path in list_images([source], known_paths=by_path):
        record = by_hash.get(hash_file(path)) if path.exists() else None
        if (record := record or by_path.get(storage.format_path(path))) is None:
            raise UserError(f"{path}: not on this run's forbid list, so cannot be revoked")
        found.append(record)
    return found
