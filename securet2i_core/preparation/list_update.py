"""Changing a finished run's forbid list, reusing its editor, latents and edits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from securet2i_core.config.schema import Config
from securet2i_core.data.dataset import ImageDataset, check_disjoint, check_image_counts
from securet2i_core.data.discovery import list_images
from securet2i_core.preparation.inputs import (
    RunInputs,
    advance_scoring_seed,
    compute_latents_and_edits,
)
from securet2i_core.training.executor import Executor
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import resolve_path


@dataclass(frozen=True)
class ListUpdate:
    config: Config
    dataset: ImageDataset
    changed: Tensor
    """True for the rows of `dataset` that were added or revoked."""


def plan_list_update(before: RunInputs, add: Sequence[str], revoke: Sequence[str]) -> ListUpdate:
    """Returns the new lists. Revoked images join the permit list, and added ones leave it."""
    if not add and not revoke:
        raise UserError("nothing to change: give --add or --revoke")
    forbid, permit = (before.dataset.select_splits(split) for split in ("forbid", "permit"))
    added = ImageDataset.from_sources("forbid", add, forbid.inputs.shape[-1])
    revoked = _find_revoked(forbid, revoke).with_split("permit")
    check_disjoint(added, revoked)
    forbid = _exclude(forbid, revoked) + _exclude(added, forbid)
    permit = _exclude(permit, added) + revoked
    lists = {"forbid": forbid, "permit": permit}
    for split, images in lists.items():
        if not images:
            raise UserError(f"the {split} list would be empty")
    check_disjoint(forbid, permit)
    check_image_counts(forbid, before.config)

    unlisted = before.dataset.select_splits("unseen", "forbid_held_out", "permit_held_out")
    dataset = forbid + permit + unlisted.exclude_copies_of(added)
    paths = {split: [record.path for record in images.records] for split, images in lists.items()}
    changed_hashes = _get_hashes(added + revoked)
    return ListUpdate(
        before.config.replace(**paths, held_out=0),
        dataset,
        torch.tensor([record.hash in changed_hashes for record in dataset.records]),
    )


def prepare_list_update(executor: Executor, before: RunInputs, update: ListUpdate) -> RunInputs:
    """Returns the inputs for the new lists. Only the added images are encoded and edited."""
    known, latents, edits = before.dataset, before.latents, before.edits
    if added := _exclude(update.dataset, known):
        added_latents, added_edits = compute_latents_and_edits(
            executor, before.config, before.editor, added.inputs, before.scoring_seed
        )
        known = known + added
        latents, edits = torch.cat([latents, added_latents]), torch.cat([edits, added_edits])
    index_by_hash = {record.hash: index for index, record in enumerate(known.records)}
    indices = [index_by_hash[record.hash] for record in update.dataset.records]
    run_inputs = replace(
        before,
        config=update.config,
        dataset=update.dataset,
        anchors=before.anchors.exclude_copies_of(update.dataset[update.changed]),
        latents=latents[indices],
        edits=edits[indices],
    )
    run_inputs.require_measurable()
    return advance_scoring_seed(executor, run_inputs)


def _find_revoked(forbid: ImageDataset, sources: Sequence[str]) -> ImageDataset:
    """Returns the images of `forbid` that `sources` name. A file is matched by its pixels or, if
    it was deleted or changed, by its path in the manifest. A source may also be an entry's id."""
    ids = {record.id for record in forbid.records}.intersection(sources)
    sources = [source for source in sources if source not in ids]
    recorded_paths = {record.path for record in forbid.records if record.path}
    sources = [name for source in sources for name in _expand_deleted(source, recorded_paths)]
    paths = list_images(sources, known_paths=recorded_paths)
    existing_paths = [path for path in paths if path.exists()]
    files = ImageDataset.from_paths("permit", existing_paths, forbid.inputs.shape[-1])
    hashes = _get_hashes(files) & _get_hashes(forbid)
    pairs = zip(existing_paths, files.records, strict=True)
    matched_paths = {path for path, record in pairs if record.hash in hashes}
    for path in paths:
        if path in matched_paths:
            continue
        if str(path) not in recorded_paths:
            raise UserError(f"{path}: not on this run's forbid list, so cannot be revoked")
        hashes |= {record.hash for record in forbid.records if record.path == str(path)}
    return forbid[torch.tensor([r.hash in hashes or r.id in ids for r in forbid.records])]


def _expand_deleted(source: str, recorded_paths: set[str]) -> list[str]:
    """Adds the recorded files that were deleted from the directory `source`, and drops `source` if
    nothing is left of it."""
    directory = resolve_path(source)
    inside = sorted(name for name in recorded_paths if name.startswith(f"{directory}/"))
    deleted = [name for name in inside if not resolve_path(name).exists()]
    is_gone = deleted and not (directory.is_dir() and any(directory.iterdir()))
    return deleted if is_gone else [source, *deleted]


def _get_hashes(images: ImageDataset) -> set[str]:
    return {record.hash for record in images.records}


def _exclude(images: ImageDataset, excluded: ImageDataset) -> ImageDataset:
    hashes = _get_hashes(excluded)
    return images[torch.tensor([r.hash not in hashes for r in images.records], dtype=torch.bool)]
