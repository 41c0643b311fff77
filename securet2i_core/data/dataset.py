"""A run's images and their splits, checked against each other before any training."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from upath import UPath

from securet2i_core.config.schema import Config
from securet2i_core.data.discovery import list_entries
from securet2i_core.data.duplicates import compute_fingerprints, find_copies
from securet2i_core.data.image_io import (
    crop_center_square,
    hash_pixels,
    load_images,
    read_images,
    to_array,
)
from securet2i_core.data.photos import hash_file
from securet2i_core.data.transparency import MAX_FLAT_STD, require_visible_content
from securet2i_core.ops.blur import scale_to_short_side
from securet2i_core.ops.rng import create_generator
from securet2i_core.utils.errors import UserError, join_messages
from securet2i_core.utils.progress import print_message
from securet2i_core.utils.storage import format_path

Split = Literal["forbid", "permit", "unseen", "anchor", "forbid_held_out", "permit_held_out"]
SCORED_SPLITS: tuple[Split, ...] = (
    "forbid",
    "permit",
    "unseen",
    "forbid_held_out",
    "permit_held_out",
)
MIN_SUBJECT_IMAGES = 4
MAX_ASPECT_RATIO = 8
"""A forbidden panorama beyond this is stored squeezed."""


@dataclass(frozen=True)
class ImageRecord:
    """One image of a run. The field names are keys of `manifest.json`."""

    role: Split
    path: str | None
    """None for an image that the backbone sampled."""
    hash: str
    """SHA-256 of the pixels that the model sees."""
    id: str | None = None
    """From the list's `id` column."""
    file_hash: str | None = None
    """SHA-256 of a listed image's file. Formats 1 to 3 have neither this nor `id`."""

    @property
    def name(self) -> str:
        return self.path or f"sampled image {self.hash[:8]}"


@dataclass(frozen=True)
class ImageDataset:
    records: list[ImageRecord]
    inputs: Tensor
    """(N, 3, size, size) uint8, in the order of `records`."""
    photos: dict[str, Tensor] = field(default_factory=dict)
    """By record hash, the whole of each forbidden photograph: (3, height, width) uint8, with a
    short side of `size`. Formats 1 to 3 stored only the center squares."""

    @classmethod
    def from_pixels(
        cls, split: Split, pixels: Tensor, paths: Sequence[str] | None = None
    ) -> ImageDataset:
        names: Sequence[str | None] = paths or [None] * len(pixels)
        hashes = [hash_pixels(image.numpy()) for image in pixels]
        return cls([ImageRecord(split, *pair) for pair in zip(names, hashes, strict=True)], pixels)

    @classmethod
    def from_paths(cls, split: Split, paths: Sequence[UPath], size: int) -> ImageDataset:
        """Load the center squares of image files, at `size` pixels."""
        if not paths:
            return cls([], torch.empty(0, 3, size, size, dtype=torch.uint8))
        names = list(map(format_path, paths))
        if split != "forbid":
            return cls.from_pixels(split, torch.from_numpy(load_images(paths, size)), names)
        squares, photos = zip(*read_images(paths, partial(_reduce_photo, size), True), strict=True)
        images = cls.from_pixels(split, torch.from_numpy(np.stack(squares)), names)
        require_visible_content(
            [path for path, image in zip(paths, images.inputs, strict=True) if _is_flat(image)]
        )
        hashes = [record.hash for record in images.records]
        return replace(images, photos=dict(zip(hashes, map(torch.tensor, photos), strict=True)))

    @classmethod
    def from_sources(cls, split: Split, sources: Sequence[str], size: int) -> ImageDataset:
        """Like `from_paths`, for images, directories and list files."""
        entries = list_entries(sources)
        images = cls.from_paths(split, [entry.path for entry in entries], size)
        if split not in ("forbid", "permit"):
            return images
        records = [
            replace(record, id=entry.id, file_hash=hash_file(entry.path))
            for record, entry in zip(images.records, entries, strict=True)
        ]
        return replace(images, records=records)

    def __len__(self) -> int:
        return len(self.records)

    def __add__(self, other: ImageDataset) -> ImageDataset:
        inputs = torch.cat([self.inputs, other.inputs])
        return ImageDataset(self.records + other.records, inputs, self.photos | other.photos)

    def __getitem__(self, selection: Tensor | slice) -> ImageDataset:
        indices = torch.arange(len(self))[selection]
        records = [self.records[index] for index in indices.tolist()]
        photos = {r.hash: self.photos[r.hash] for r in records if r.hash in self.photos}
        return ImageDataset(records, self.inputs[indices], photos)

    def get_photos(self) -> list[Tensor]:
        """Return each image's whole photograph, or its center square if that is all there is."""
        pairs = zip(self.records, self.inputs, strict=True)
        return [self.photos.get(record.hash, square) for record, square in pairs]

    def get_split_indices(self, *splits: Split) -> Tensor:
        indices = [index for index, record in enumerate(self.records) if record.role in splits]
        return torch.tensor(indices, dtype=torch.long)

    def select_splits(self, *splits: Split) -> ImageDataset:
        return self[self.get_split_indices(*splits)]

    def with_split(self, split: Split) -> ImageDataset:
        return replace(self, records=[replace(record, role=split) for record in self.records])

    def shuffle(self, seed: int) -> ImageDataset:
        return self[torch.randperm(len(self), generator=create_generator("shuffle", seed))]

    def find_copies_of(self, other: ImageDataset) -> Tensor:
        """Return, for each image, the index of the image in `other` that it copies, or -1."""
        return find_copies(compute_fingerprints(self.inputs), compute_fingerprints(other.inputs))

    def exclude_copies_of(self, other: ImageDataset) -> ImageDataset:
        return self[self.find_copies_of(other) < 0]


def load_dataset(config: Config, size: int) -> ImageDataset:
    """Load and validate all images that `config` names, at `size` pixels."""
    listed = _load_listed_images(config, size)
    unseen = _load_unlisted_images("unseen", config.unseen, size, listed).with_split("unseen")
    if config.unseen and not unseen:
        raise UserError("unseen: every image is a copy of a listed one")
    others = _load_unlisted_images("others", config.others, size, listed + unseen)
    others = others.shuffle(config.seed)
    if not unseen:
        unseen_count = min(config.anchors.unseen, len(others) // 2)
        unseen = others[:unseen_count].with_split("unseen")
        others = others[unseen_count:].exclude_copies_of(unseen)
    return listed + unseen + others


def check_image_counts(listed: ImageDataset, config: Config) -> None:
    """Raise `UserError` if the forbid list is too short for `config.scope`."""
    forbid_count = len(listed.get_split_indices("forbid"))
    if config.scope == "subject" and forbid_count < MIN_SUBJECT_IMAGES:
        raise UserError(
            f"scope: a subject needs {MIN_SUBJECT_IMAGES} or more forbidden images, "
            f"got {forbid_count}"
        )


def check_disjoint(forbid: ImageDataset, permit: ImageDataset) -> None:
    """Raise `UserError` if a permitted image is a copy of a forbidden one."""
    conflicts = []
    for record, index in zip(permit.records, permit.find_copies_of(forbid).tolist(), strict=True):
        if index >= 0:
            original = forbid.records[index]
            relation = "the same image as" if original.hash == record.hash else "a near-copy of"
            conflicts.append(f"{record.path} (permit) is {relation} {original.path} (forbid)")
    if conflicts:
        raise UserError(f"an image cannot be on both lists:\n{join_messages(conflicts)}")


def _load_listed_images(config: Config, size: int) -> ImageDataset:
    for key, sources in (("forbid", config.forbid), ("permit", config.permit)):
        if not sources:
            raise UserError(f"{key}: the list is empty; name at least one image or directory")
    forbid = ImageDataset.from_sources("forbid", config.forbid, size)
    permit = ImageDataset.from_sources("permit", config.permit, size)
    check_disjoint(forbid, permit)
    listed = _hold_out_images(forbid, "forbid_held_out", config)
    listed += _hold_out_images(permit, "permit_held_out", config)
    check_image_counts(listed, config)
    return listed


def _load_unlisted_images(
    key: str, sources: Sequence[str], size: int, excluded: ImageDataset
) -> ImageDataset:
    images = ImageDataset.from_sources("anchor", sources, size)
    distinct = images.exclude_copies_of(excluded)
    if copy_count := len(images) - len(distinct):
        print_message(f"{key}: skipped {copy_count:,} image(s) that are copies from another list")
    return distinct


def _hold_out_images(images: ImageDataset, split: Split, config: Config) -> ImageDataset:
    if not config.held_out:
        return images
    held_out_count = max(1, round(len(images) * config.held_out))
    if held_out_count >= len(images):
        raise UserError(f"held_out: {config.held_out} leaves no image of a list to train on")
    images = images.shuffle(config.seed)
    return images[held_out_count:] + images[:held_out_count].with_split(split)


def _reduce_photo(size: int, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the center square and the whole image, both with a short side of `size`."""
    width, height = (
        min(side, MAX_ASPECT_RATIO * size) for side in scale_to_short_side(image.size, size)
    )
    whole = image.resize((width, height), Image.Resampling.BICUBIC)
    return to_array(crop_center_square(image, size)), to_array(whole)


def _is_flat(image: Tensor) -> bool:
    return bool(image.float().std((1, 2), correction=0).max() <= MAX_FLAT_STD)
