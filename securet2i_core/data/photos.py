"""The whole photographs of a latent run: stored as files, and decoded only where they are used."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from upath import UPath

from securet2i_core.data.discovery import ListEntry
from securet2i_core.data.image_io import read_image, to_array
from securet2i_core.ops.blur import scale_to_short_side
from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError

MAX_FILE_BYTES = 2**30
MAX_LONG_SIDE_RATIO = 4
"""A panorama is scaled down until its long side is this many times `resolution`."""


@dataclass(frozen=True)
class PhotoRecord:
    """One line of a latent run's manifest."""

    role: str
    path: str
    hash: str
    """SHA-256 of the file, and the name of its stored copy."""
    id: str | None = None

    @property
    def is_forbidden(self) -> bool:
        return self.role.startswith("forbid")


@dataclass(frozen=True)
class PhotoStore:
    """A private directory of files named by their hashes, which every worker can read."""

    directory: UPath

    def add_entries(self, entries: Sequence[ListEntry], role: str) -> list[PhotoRecord]:
        """Copy the files one at a time. Files with the same content give one record."""
        records: dict[str, PhotoRecord] = {}
        for entry in entries:
            digest = self.add_content(storage.read_bytes(entry.path, MAX_FILE_BYTES))
            path = storage.format_path(entry.path)
            records.setdefault(digest, PhotoRecord(role, path, digest, entry.id))
        return list(records.values())

    def add_content(self, content: bytes) -> str:
        """Store a file's bytes, and return their hash."""
        digest = hashlib.sha256(content).hexdigest()
        storage.create_private_directory(self.directory)
        storage.write_file(self.directory / digest, content, private=True)
        return digest

    def read(self, record: PhotoRecord, keep_alpha: bool = False) -> Image.Image:
        """Decode a stored photograph. An error names the user's file."""
        file = self.directory / record.hash
        try:
            return read_image(file, keep_alpha)
        except UserError as error:
            raise UserError(str(error).replace(str(file), record.path)) from None


def hash_file(path: UPath) -> str:
    """Return the SHA-256 of an image file, in hexadecimal."""
    return hashlib.sha256(storage.read_bytes(path, MAX_FILE_BYTES)).hexdigest()


def resize_to_resolution(image: Image.Image, resolution: int) -> Image.Image:
    """Scale to a short side of `resolution`, as pipelines do: by Lanczos, to multiples of 8."""
    limit = MAX_LONG_SIDE_RATIO * resolution * min(image.size) // max(image.size)
    size = scale_to_short_side(image.size, max(16, min(resolution, limit)), multiple=8)
    width, height = (min(side, MAX_LONG_SIDE_RATIO * resolution) for side in size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def to_batch(image: Image.Image) -> Tensor:
    """Return an RGB image as a (1, 3, height, width) uint8 tensor."""
    return torch.from_numpy(to_array(image))[None]
