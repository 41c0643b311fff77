import io
import struct
import threading
import time
import zlib

import factories
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from upath import UPath

from ray_jobs.cli.parser import main
from securet2i_core.data import color, image_io
from securet2i_core.data.decoding import configure_pillow
from securet2i_core.data.discovery import list_images
from securet2i_core.data.image_io import load_images, read_image, read_images, to_image
from securet2i_core.utils.errors import UserError

SHARED_DATA = UPath(factories.SHARED, "data")
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
REFERENCE = to_image(factories.make_images(1, 0, 64)[0].numpy()).crop((0, 0, 64, 48))

property_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def decode(tmp_path):
    def decode_bytes(data, **options):
        (path := UPath(tmp_path, "写真 1.GIF")).write_bytes(data)
        return np.asarray(read_image(path, **options)).astype(int)

    return decode_bytes


def encode(image, file_format, **options):
    configure_pillow()
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def make_png_chunk(chunk_type, data):
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def assert_matches_reference(pixels):
    assert np.abs(pixels - REFERENCE).mean() < 3


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP", "JPEG", "WEBP", "AVIF", "HEIF"])
def test_format_is_read_under_any_name(decode, file_format):
    assert_matches_reference(decode(encode(REFERENCE, file_format, quality=95)))


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_applied(decode, file_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = REFERENCE.rotate(90, expand=True)
    assert_matches_reference(decode(encode(rotated, file_format, exif=exif.tobytes(), quality=95)))


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP"])
def test_orientation_is_applied_despite_a_mistyped_tag(decode, file_format):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    rotated = REFERENCE.rotate(90, expand=True)
    assert_matches_reference(decode(encode(rotated, file_format, exif=exif, quality=95)))


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(
    "metadata",
    [
        {"exif": b"Exif\0\0garbage!"},
        {"icc_profile": SRGB_PROFILE[:200]},
        {"icc_profile": b"garbage"},
        {"icc_profile": SRGB_PROFILE.replace(b"rXYZ", b"____")},
        {"icc_profile": SRGB_PROFILE.replace(b"RGB ", b"CMYK")},
    ],
)
def test_damaged_metadata_is_ignored(decode, file_format, metadata):
    assert_matches_reference(decode(encode(REFERENCE, file_format, quality=95, **metadata)))


def test_large_or_damaged_png_text_is_ignored(decode):
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    assert_matches_reference(decode(encode(REFERENCE, "PNG", pnginfo=text_chunks)))
    data = encode(REFERENCE, "PNG")
    bad_checksum = make_png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)
    for chunk in (bad_checksum, make_png_chunk(b"pHYs", b"short")):
        for offset in (33, -12):
            assert_matches_reference(decode(data[:offset] + chunk + data[offset:]))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_may_lack_its_end_marker_but_not_image_data(decode, options):
    data = encode(REFERENCE, "JPEG", quality=95, **options)
    for length in (-1, -2):
        assert np.array_equal(decode(data[:length]), decode(data))
    truncated_lengths = [-12, -60, len(data) // 2]
    if "restart_marker_rows" in options:
        truncated_lengths.append(data.rindex(b"\xff\xd1"))
    for length in truncated_lengths:
        with pytest.raises(UserError, match="cannot be read"):
            decode(data[:length])


@pytest.mark.parametrize(
    ("image", "file_format", "expected"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 51)), "PNG", [204] * 3),
        (Image.new("LA", (8, 8), (0, 51)), "PNG", [204] * 3),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "TIFF", [0, 255, 255]),
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", [100] * 3),
        (Image.new("I;16", (8, 8), 100 * 257), "PPM", [100] * 3),
        (Image.new("I", (8, 8), 100 * 257), "TIFF", [100] * 3),
        (Image.new("I", (8, 8), 100), "TIFF", [100] * 3),
        (Image.new("F", (8, 8), 0.2), "TIFF", [51] * 3),
        (Image.new("F", (8, 8), 136), "TIFF", [136] * 3),
    ],
)
def test_pixel_format_is_converted(decode, image, file_format, expected):
    assert decode(encode(image, file_format))[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("mode", "value"), [("F", 4), ("F", 1000), ("F", -1), ("F", np.nan), ("I", -5), ("I", 2**20)]
)
def test_ambiguous_value_range_is_named(decode, mode, value):
    with pytest.raises(UserError, match="value of white is unknown"):
        decode(encode(Image.new(mode, (8, 8), value), "TIFF"))


def test_lab_tiff_is_converted(decode):
    assert_matches_reference(decode(encode(REFERENCE.convert("LAB"), "TIFF")))


def test_icc_profile_is_applied_and_metadata_is_dropped(tmp_path):
    swapped = SRGB_PROFILE.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ")
    profile = swapped.replace(b"____", b"bXYZ")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png", icc_profile=profile)
    image = read_image(UPath(tmp_path, "a.png"))
    assert np.abs(np.asarray(image)[0, 0] - [0, 0, 255]).max() <= 1 and not image.info


def test_alpha_is_kept_on_request(decode):
    data = encode(Image.new("RGBA", (8, 8), (1, 2, 3, 51)), "PNG")
    assert decode(data, keep_alpha=True)[0, 0].tolist() == [1, 2, 3, 51]
    assert decode(encode(REFERENCE, "PNG"), keep_alpha=True).shape == (48, 64, 3)


def test_all_unreadable_files_are_named(tmp_path):
    data = encode(REFERENCE, "PNG")
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 20000, 20000, 8, 0, 0, 0, 0))
    contents = {"a.png": data[:300], "b.jpg": b"text", "c.png": data[:8] + header + data[33:]}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=r"a\.png.*truncated.*\n.*b\.jpg.*not an image.*\n.*limit"):
        load_images(list_images([str(tmp_path)]), 8)


def test_memory_error_is_a_user_error(decode, monkeypatch):
    monkeypatch.setattr(image_io, "convert_to_srgb", lambda *arguments: bytearray(2**60))
    with pytest.raises(UserError, match="not enough memory"):
        decode(encode(REFERENCE, "PNG"))


def test_large_images_are_processed_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(image_io, "MAX_CONCURRENT_PIXELS", 100)
    REFERENCE.save(tmp_path / "a.png")
    lock = threading.Lock()

    def check_exclusive(image):
        if is_exclusive := lock.acquire(blocking=False):
            time.sleep(0.02)
            lock.release()
        return is_exclusive

    assert all(read_images([UPath(tmp_path, "a.png")] * 4, check_exclusive))


@property_settings
@given(
    st.integers(1, 20),
    st.integers(1, 20),
    st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA"]),
    st.integers(1, 8),
)
def test_png_of_any_shape_mode_and_orientation_is_read_exactly(
    decode, monkeypatch, width, height, mode, orientation
):
    monkeypatch.setattr(color, "STRIP_PIXELS", 50)
    values = np.random.default_rng(width).integers(0, 256, (height, width, 4), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(Image.fromarray(values).convert(mode), "PNG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    assert np.abs(decode(data) - expected.convert("RGB")).max() <= 1


@property_settings
@given(
    st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "QOI"]),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4),
    st.none() | st.integers(0, 400),
)
def test_corrupt_file_gives_rgb_or_a_one_line_error(
    decode, monkeypatch, file_format, edits, length
):
    monkeypatch.setattr("securet2i_core.data.decoding.MAX_PIXELS", 2**16)
    data = bytearray(encode(REFERENCE.resize((12, 8)), file_format))
    for offset, value in edits:
        data[offset % len(data)] = value
    try:
        assert decode(data[:length]).shape[2] == 3
    except UserError as error:
        assert "1.GIF: " in str(error) and "\n" not in str(error)


def test_inspect_writes_the_center_square(tmp_path):
    REFERENCE.save(tmp_path / "a.png")
    arguments = ["inspect", tmp_path / "a.png", "--size", 48, "--out", tmp_path / "out"]
    assert main(list(map(str, arguments))) == 0
    assert np.array_equal(Image.open(tmp_path / "out" / "a.png"), REFERENCE.crop((8, 0, 56, 48)))


@factories.needs_shared
def test_real_files_of_every_format():
    paths = list_images([str(SHARED_DATA / "formats")])
    pixels = load_images(paths, 32).astype(int)
    images = {path.name: image for path, image in zip(paths, pixels, strict=True)}
    assert len(images) == 54 and all(image.std() > 0.3 for image in images.values())
    for orientation in range(2, 9):
        assert np.abs(images[f"Landscape_{orientation}.jpg"] - images["Landscape_1.jpg"]).mean() < 3
    values = np.asarray(Image.open(SHARED_DATA.path + "/formats/pngsuite/basn0g16.png"))
    assert np.abs(images["basn0g16.png"][0] - values / 257).max() <= 0.5
