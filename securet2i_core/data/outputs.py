"""The only writer of image outputs. It never replaces an input."""

import hashlib
import io
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import batched

from PIL import Image, PngImagePlugin
from upath import UPath

from securet2i_core.data.discovery import list_images
from securet2i_core.data.image_io import read_images
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.progress import create_progress_bar
from securet2i_core.utils.storage import (
    get_file_identity,
    is_local,
    translate_storage_errors,
    write_file,
)

SIGNATURE_KEY = "securet2i"
"""Keyword of the PNG text chunk that marks a file as an output."""
MAX_STEM_BYTES = 255 - len(".png")


def write_images(
    title: str,
    sources: Sequence[str],
    output_directory: UPath,
    convert: Callable[[list[Image.Image]], list[Image.Image]],
    batch_size: int = 1,
    overwrite: bool = False,
    protected_paths: Sequence[UPath] = (),
    preprocess: Callable[[Image.Image], Image.Image] | None = None,
) -> list[UPath]:
    """Convert each image in `sources` and write it to `output_directory/<stem>.png`.

    All output paths are checked before the first image is read.

    Args:
        title: Label of the progress bar. It also identifies the command: a file that a call
            with the same title wrote, and whose pixels are unchanged, may be replaced.
        convert: Maps up to `batch_size` RGB images to as many images, of any size.
        overwrite: Whether other existing files may be replaced.
        protected_paths: Further inputs, such as a mask. No input is ever replaced.
        preprocess: Applied to each image as it is read, so that a batch need not hold
            full-size images.

    Returns:
        The output paths, in input order.
    """
    input_paths = list_images(sources)
    output_paths = get_output_paths(input_paths, output_directory)
    with translate_storage_errors(output_directory):
        _check_output_directory(output_directory)
        existing_paths = [path for path in output_paths if path.exists() or _is_symlink(path)]
        _check_not_inputs(existing_paths, [*input_paths, *protected_paths])
        _check_replaceable(existing_paths, title, overwrite)
    with create_progress_bar(title, len(input_paths)) as progress_bar:
        for indices in batched(range(len(input_paths)), batch_size, strict=False):
            images = read_images([input_paths[index] for index in indices], preprocess)
            for index, image in zip(indices, convert(images), strict=True):
                _write_signed_png(output_paths[index], image, title)
            progress_bar.update(len(indices))
    return output_paths


def get_output_paths(input_paths: Sequence[UPath], output_directory: UPath) -> list[UPath]:
    """Return `output_directory/<stem>.png` for each input. Repeated stems get -2, -3, ..."""
    stems = [_get_stem(path) for path in input_paths]
    reserved_keys = set(map(_fold_name, stems))
    counts: Counter[str] = Counter()
    output_paths = []
    for stem in stems:
        key, name = _fold_name(stem), stem
        counts[key] += 1
        if counts[key] > 1:
            while _fold_name(name := _fit_stem(stem, f"-{counts[key]}")) in reserved_keys:
                counts[key] += 1
            reserved_keys.add(_fold_name(name))
        output_paths.append(output_directory / f"{name}.png")
    return output_paths


def _get_stem(path: UPath) -> str:
    if path.protocol in ("http", "https"):  # The query string may hold a credential.
        path = UPath(str(path).partition("?")[0])
    return _fit_stem(path.stem)


def _fit_stem(stem: str, suffix: str = "") -> str:
    """Return `stem + suffix`, with `stem` truncated to fit `MAX_STEM_BYTES`."""
    while len(os.fsencode(stem + suffix)) > MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem + suffix


def _fold_name(name: str) -> str:
    """Fold case and Unicode normalization, as some file systems do."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_symlink(path: UPath) -> bool:
    return is_local(path) and path.is_symlink()


def _check_output_directory(directory: UPath) -> None:
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory}: --out must be a directory, but this is a file")


def _check_not_inputs(existing_paths: Sequence[UPath], input_paths: Sequence[UPath]) -> None:
    if not existing_paths:
        return
    inputs = {get_file_identity(path): path for path in input_paths if path.exists()}
    for path in existing_paths:
        if path.exists() and (input_path := inputs.get(get_file_identity(path))):
            raise UserError(f"{path}: the input {input_path} would be overwritten; change --out")


def _check_replaceable(existing_paths: Sequence[UPath], title: str, overwrite: bool) -> None:
    for path in existing_paths:
        if path.is_dir():
            raise UserError(f"{path}: is a directory, so it cannot be replaced; change --out")
        if not overwrite and not _has_signature(path, title):
            raise UserError(
                f"{path}: already exists, and this command did not write it; "
                "change --out, or pass --overwrite to replace it"
            )


def _compute_signature(image: Image.Image, title: str) -> str:
    """Hash the pixels too, since image editors keep text chunks when they save a changed file."""
    return hashlib.sha256(title.encode() + image.tobytes()).hexdigest()[:16]


def _has_signature(path: UPath, title: str) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file, PngImagePlugin.PngImageFile(file) as image:
            signature = image.info.get(SIGNATURE_KEY)
            return signature is not None and signature == _compute_signature(image, title)
    except OSError, SyntaxError, ValueError:
        return False


def _write_signed_png(path: UPath, image: Image.Image, title: str) -> None:
    text_chunks, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    text_chunks.add_text(SIGNATURE_KEY, _compute_signature(image, title))
    image.save(buffer, "PNG", pnginfo=text_chunks, icc_profile=None)
    with translate_storage_errors(path, "written"):
        write_file(path, buffer.getvalue())
