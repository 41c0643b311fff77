"""Decoding of image files, with the tolerance for damaged metadata that viewers have."""

import io
import struct
import warnings
import zlib
from contextlib import suppress
from functools import cache
from typing import IO

from PIL import ExifTags, Image, PngImagePlugin
from pillow_heif import register_heif_opener

MAX_PIXELS = 250_000_000
"""The largest phone cameras give 200 million."""
MAX_METADATA_BYTES = 2**26
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_RENDERING_CHUNKS = (b"tRNS", b"iCCP", b"eXIf")
JPEG_END_MARKER = b"\xff\xd9"
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@cache
def configure_pillow() -> None:
    """Register HEIC and raise Pillow's limits. These settings exist only process-wide."""
    register_heif_opener()
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES)
    warnings.filterwarnings("ignore", rf".*limit of {MAX_PIXELS} ", Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


def open_image(file: IO[bytes]) -> Image.Image:
    """Parse the header of `file`. Raises `DecompressionBombError` above `MAX_PIXELS`."""
    configure_pillow()
    try:
        image = Image.open(file)
    except OSError, ValueError:
        file.seek(0)
        if file.read(len(PNG_SIGNATURE)) != PNG_SIGNATURE:
            raise
        image = Image.open(io.BytesIO(PNG_SIGNATURE + _strip_png_metadata(file.read())))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def decode_image(image: Image.Image, file: IO[bytes]) -> Image.Image:
    """Return `image`, opened from `file`, with its first frame loaded."""
    try:
        image.load()
    except OSError, ValueError, SyntaxError:
        file.seek(0)
        if image.format == "PNG":
            chunks = _strip_png_metadata(file.read().removeprefix(PNG_SIGNATURE))
            return _decode_bytes(PNG_SIGNATURE + chunks)
        if image.format in ("JPEG", "MPO"):
            return _decode_unterminated_jpeg(file.read(), "progressive" in image.info)
        raise
    return image


def get_upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transposition that the EXIF orientation of a loaded image calls for."""
    # `ImageOps.exif_transpose` serializes all other tags, and fails on one of the wrong type.
    with suppress(OSError, ValueError, SyntaxError, TypeError, struct.error):
        return TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _decode_bytes(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def _strip_png_metadata(chunks: bytes) -> bytes:
    """Keep the critical chunks, and those of `PNG_RENDERING_CHUNKS` with a valid checksum."""
    kept_chunks, offset = [], 0
    while offset + 8 <= len(chunks):
        length, chunk_type = struct.unpack_from(">I4s", chunks, offset)
        chunk = chunks[offset : offset + length + 12]
        is_intact = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        if chunk_type[:1].isupper() or (chunk_type in PNG_RENDERING_CHUNKS and is_intact):
            kept_chunks.append(chunk)
        offset += length + 12
    return b"".join(kept_chunks)


def _decode_unterminated_jpeg(data: bytes, is_progressive: bool) -> Image.Image:
    """Decode a JPEG that lacks only its end marker, and raise `OSError` if it lacks more.

    The decoder reads ahead, so it needs padding. The pixels depend on the padding's value only
    if image data is missing.
    """
    data = data.removesuffix(JPEG_END_MARKER[:1])
    suffix = JPEG_END_MARKER if is_progressive else b""
    first, second = (_decode_bytes(data + byte * 32 + suffix) for byte in (b"\x00", b"\xa5"))
    if first.tobytes() != second.tobytes():
        raise OSError("image file is truncated")
    return first
