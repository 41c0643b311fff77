"""The only image loader. It returns the upright sRGB pixels that a viewer shows."""

import hashlib
import io
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps
from upath import UPath

from securet2i_core.data.color import convert_to_srgb
from securet2i_core.data.decoding import MAX_PIXELS, decode_image, get_upright_transpose, open_image
from securet2i_core.utils.errors import UserError, join_messages
from securet2i_core.utils.progress import create_progress_bar
from securet2i_core.utils.storage import is_local, read_bytes, require_regular_file

MAX_REMOTE_FILE_BYTES = 2**31
MAX_CONCURRENT_PIXELS = 2**25
"""Larger images are decoded one at a time, so peak memory does not grow with the thread count."""
THREAD_COUNT = 4

_large_image_lock = threading.RLock()


def read_image(path: UPath, keep_alpha: bool = False) -> Image.Image:
    """Return the whole image, upright, in 8-bit sRGB and without metadata.

    Transparency is composited on white, or returned as RGBA with `keep_alpha`.
    """
    with ExitStack() as lock_scope:
        return _read_image(path, keep_alpha, lock_scope)


def read_images(
    paths: Sequence[UPath],
    transform: Callable[[Image.Image], Any] | None = None,
    show_progress: bool = False,
    keep_alpha: bool = False,
) -> list[Any]:
    """Read images in parallel, and return them or the non-string results of `transform`.

    One `UserError` names all unreadable files.
    """

    def try_read(path: UPath) -> Any:
        try:
            with ExitStack() as lock_scope:
                if transform is None:
                    return _read_image(path, keep_alpha, lock_scope)
                return transform(_read_image(path, keep_alpha, lock_scope))
        except UserError as error:
            return str(error)
        except MemoryError:
            return f"{path}: not enough memory to process it"

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        results = pool.map(try_read, paths, buffersize=16 * THREAD_COUNT)
        if show_progress:
            results = iter(create_progress_bar("Reading images", len(paths), results))
        return require_readable(list(results))


def map_images(
    paths: Sequence[UPath],
    transform: Callable[[Image.Image], Image.Image],
    show_progress: bool = True,
) -> list[np.ndarray]:
    """Return `transform` of each image as (3, height, width) uint8. See `read_images`."""
    return read_images(paths, lambda image: to_array(transform(image)), show_progress)


def load_image(path: UPath, size: int) -> np.ndarray:
    """Return the image's center square as (3, size, size) uint8."""
    return load_images([path], size, show_progress=False)[0]


def load_images(paths: Sequence[UPath], size: int, show_progress: bool = True) -> np.ndarray:
    """Return the images' center squares as (N, 3, size, size) uint8."""
    return np.stack(map_images(paths, partial(crop_center_square, size=size), show_progress))


def require_readable[T](results: Sequence[T | str]) -> list[T]:
    """Return `results`, or raise one `UserError` with those that are error messages."""
    if errors := [item for item in results if isinstance(item, str)]:
        raise UserError(join_messages(errors))
    return [item for item in results if not isinstance(item, str)]


def is_image_file(path: UPath) -> bool:
    """Return whether a regular file starts with the header of a known image format."""
    with _open_file(path) as file:
        try:
            open_image(file)
        except Image.DecompressionBombError:
            return True
        except Exception:
            return False
    return True


def crop_center_square(image: Image.Image, size: int) -> Image.Image:
    """Return the image's center square, resized to `size` pixels."""
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def to_array(image: Image.Image) -> np.ndarray:
    """Return an RGB image's pixels as (3, height, width) uint8."""
    return np.array(image).transpose(2, 0, 1)


def to_image(pixels: np.ndarray) -> Image.Image:
    """Return (3, height, width) uint8 pixels as an RGB image."""
    return Image.fromarray(pixels.transpose(1, 2, 0))


def encode_png(pixels: np.ndarray) -> bytes:
    """Return (3, height, width) uint8 pixels as the content of a PNG file."""
    buffer = io.BytesIO()
    to_image(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def hash_pixels(pixels: np.ndarray) -> str:
    """Return the SHA-256 of an array's values, in hexadecimal."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()


def _open_file(path: UPath) -> IO[bytes]:
    if not is_local(path):  # Decoders seek, which many HTTP servers do not support.
        return io.BytesIO(read_bytes(path, MAX_REMOTE_FILE_BYTES))
    require_regular_file(path)
    return open(path.path, "rb")


def _read_image(path: UPath, keep_alpha: bool, lock_scope: ExitStack) -> Image.Image:
    """Read an image. A large one holds `_large_image_lock` until `lock_scope` exits."""
    try:
        with _open_file(path) as file:
            image = open_image(file)
            if image.width * image.height > MAX_CONCURRENT_PIXELS:
                lock_scope.enter_context(_large_image_lock)
            image = decode_image(image, file)
            transpose = get_upright_transpose(image)
            image = convert_to_srgb(image, keep_alpha)
        return image if transpose is None else image.transpose(transpose)
    except UserError:
        raise
    except Image.UnidentifiedImageError:
        reason = "not an image, or not in a known format"
    except Image.DecompressionBombError:
        reason = f"larger than the limit of {MAX_PIXELS:,} pixels"
    except MemoryError:
        reason = "not enough memory to decode it"
    except Exception as error:  # On a corrupt file, decoders raise nearly every exception type.
        detail = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        reason = f"cannot be read: {detail}"
    raise UserError(f"{path}: {reason}")
