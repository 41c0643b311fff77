"""Decoding a run's photographs on the executor, and checking its lists against each other."""

from dataclasses import dataclass, replace

import torch
from upath import UPath

from securet2i_core.data.duplicates import compute_fingerprint, find_copies
from securet2i_core.data.image_io import require_readable
from securet2i_core.data.photos import PhotoRecord, PhotoStore, resize_to_resolution
from securet2i_core.data.transparency import describe_hidden_content, is_hidden_by_white_background
from securet2i_core.gating.vae.artifacts import load_descriptor_network
from securet2i_core.gating.vae.image_descriptors import (
    describe_copies,
    describe_exact_views,
    describe_image,
)
from securet2i_core.recipes.latent.evidence import Evidence
from securet2i_core.recipes.latent.run import LatentRun
from securet2i_core.training.executor import Executor
from securet2i_core.utils.errors import UserError, join_messages

PHOTOS_PER_TASK = 16


def describe_photos(executor: Executor, run: LatentRun, descriptor: UPath | None) -> None:
    """Add evidence for the photographs that lack it, and drop unlisted copies of listed ones.

    Raises one `UserError` for all unreadable files, or for all images that are on both lists."""
    describer = _Describer(run.store, descriptor, run.resolution, run.config.seed)
    pending = [record for record in run.records if record.hash not in run.evidence]
    results = executor.map_items("Reading images", describer, pending, PHOTOS_PER_TASK)
    for record, evidence in zip(pending, require_readable(results), strict=True):
        run.evidence.setdefault(record.hash, evidence)

    forbid, permit = (
        run.select("forbid", "forbid_held_out"),
        run.select("permit", "permit_held_out"),
    )
    messages = [
        f"{record.path} (permit) is "
        f"{'the same image as' if record.hash == original.hash else 'a near-copy of'} "
        f"{original.path} (forbid)"
        for record, original in _find_copies(run, permit, forbid).items()
    ]
    if messages:
        raise UserError(f"an image cannot be on both lists:\n{join_messages(messages)}")
    copies = _find_copies(run, run.select("unseen", "anchor"), forbid + permit)
    copies |= _find_copies(run, run.select("anchor"), run.select("unseen"))
    run.records = [record for record in run.records if record not in copies]


def _find_copies(
    run: LatentRun, records: list[PhotoRecord], originals: list[PhotoRecord]
) -> dict[PhotoRecord, PhotoRecord]:
    if not records or not originals:
        return {}
    fingerprints = (
        torch.stack([run.evidence[record.hash].fingerprint for record in part])
        for part in (records, originals)
    )
    indices = find_copies(*fingerprints).tolist()
    return {record: originals[i] for record, i in zip(records, indices, strict=True) if i >= 0}


@dataclass(frozen=True)
class _Describer:
    store: PhotoStore
    descriptor: UPath | None
    resolution: int
    seed: int

    def __call__(self, record: PhotoRecord) -> Evidence | str:
        """Return the evidence that the record's role needs, or an error message."""
        try:
            image = self.store.read(record, keep_alpha=record.role == "forbid")
            if is_hidden_by_white_background(image):
                return describe_hidden_content(record.path)
            image = image if image.mode == "RGB" else self.store.read(record)
        except UserError as error:
            return str(error)
        evidence = Evidence(compute_fingerprint(image))
        if self.descriptor is None:
            return evidence
        network = load_descriptor_network(self.descriptor)
        if record.role not in ("forbid", "permit"):
            image = resize_to_resolution(image, self.resolution)
            return replace(evidence, exact=describe_image(network, image, image.size[::-1])[None])
        evidence = replace(evidence, exact=describe_exact_views(network, image, self.resolution))
        if record.role == "permit":
            return evidence
        copies = describe_copies(network, image, self.resolution, self.seed, record.hash)
        return replace(evidence, copies=copies)
