import os
import subprocess
import sys

import pytest
from PIL import Image, ImageOps, PngImagePlugin
from upath import UPath

from securet2i_core.data.conversion import convert_files
from securet2i_core.data.outputs import get_output_paths, write_images
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import resolve_path


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (12, 8), "red").save("photos/a.png")
    return tmp_path / "photos" / "a.png"


def write_inverted(source, output_directory, title="Editing", **options):
    def invert(images):
        return list(map(ImageOps.invert, images))

    return write_images(title, [source], resolve_path(output_directory), invert, **options)


def test_whole_images_are_written_in_order_and_nothing_else():
    for name, size in (("b.jpg", (5, 9)), ("c.png", (1, 1))):
        Image.new("RGB", size).save(f"photos/{name}")
    paths = write_inverted("photos", "out", batch_size=2)
    assert [Image.open(path.path).size for path in paths] == [(12, 8), (5, 9), (1, 1)]
    assert Image.open("out/a.png").getpixel((0, 0)) == (0, 255, 255)
    assert sorted(os.listdir("out")) == ["a.png", "b.png", "c.png"]


@pytest.mark.parametrize(
    ("source", "output_directory"),
    [
        ("photos/a.png", "photos"),
        ("photos/a.png", "alias"),
        ("alias/a.png", "photos"),
        ("photos/a.png", "photos/new/.."),
        ("photos/a.png", "file://{}/photos"),
        ("photos/a.png", "local://{}/photos"),
        ("links/a.png", "photos"),
        ("photos/a.png", "links"),
        ("photos/a.png", "hard_links"),
        ("list.txt", "alias"),
    ],
)
def test_input_is_never_replaced(tmp_path, photo, source, output_directory):
    os.symlink("photos", "alias")
    for directory, create_link in (("links", os.symlink), ("hard_links", os.link)):
        os.mkdir(directory)
        create_link(photo, f"{directory}/a.png")
    (tmp_path / "list.txt").write_text("photos/a.png")
    content = photo.read_bytes()
    with pytest.raises(UserError, match="would be overwritten"):
        write_inverted(source, output_directory.format(tmp_path), overwrite=True)
    assert photo.read_bytes() == content


def test_earlier_output_is_not_replaced_when_it_is_an_input_or_a_mask():
    paths = write_inverted("photos", "out")
    with pytest.raises(UserError, match="would be overwritten"):
        write_inverted("out", "out")
    with pytest.raises(UserError, match="would be overwritten"):
        convert_files("Editing", ["photos"], UPath("out"), 4, overwrite=True, protected_paths=paths)


def test_other_file_is_replaced_only_with_overwrite(photo):
    Image.new("RGB", (8, 8)).save("photos/a.jpg")
    content = photo.read_bytes()
    with pytest.raises(UserError, match=r"a\.png: already exists.*--overwrite"):
        convert_files("Reading", ["photos/a.jpg"], UPath("photos"), 4)
    assert photo.read_bytes() == content
    convert_files("Reading", ["photos/a.jpg"], UPath("photos"), 4, overwrite=True)
    assert Image.open(photo).size == (4, 4)


def test_command_replaces_only_its_own_unchanged_outputs():
    assert write_inverted("photos", "out") == write_inverted("photos", "out")
    with pytest.raises(UserError, match="--overwrite"):
        write_inverted("photos", "out", title="Reading")
    retouched, text_chunks = Image.open("out/a.png"), PngImagePlugin.PngInfo()
    text_chunks.add_text("securet2i", retouched.info["securet2i"])
    retouched.putpixel((0, 0), (1, 2, 3))
    retouched.save("out/a.png", pnginfo=text_chunks)
    with pytest.raises(UserError, match="--overwrite"):
        write_inverted("photos", "out")


def test_unusable_output_path_is_named():
    with pytest.raises(UserError, match="must be a directory"):
        write_inverted("photos", "photos/a.png")
    with pytest.raises(UserError, match="cannot be written"):
        write_inverted("photos", "photos/a.png/out")
    os.makedirs("out/a.png")
    with pytest.raises(UserError, match="is a directory"):
        write_inverted("photos", "out", overwrite=True)


@pytest.mark.parametrize("name", ["a" * 240 + ".png", "a" * 251 + ".png", "写" * 85])
def test_long_name_is_written(photo, name):
    photo.rename(photo.with_name(name))
    (path,) = write_inverted("photos", "out")
    assert path.is_file() and (path.name == name or not name.endswith(".png"))


def test_output_names_are_distinct_and_have_no_query_string():
    names = ["/a/x.jpg", "/b/X.png", "/c/x-2.png", "/d/x.png", "/\xe9.png", "/e\u0301.png"]
    inputs = [*map(UPath, names), UPath("http://localhost/y.png?signature=a.b/c")]
    assert [path.name for path in get_output_paths(inputs, UPath("/out"))] == [
        *("x.png", "X-3.png", "x-2.png", "x-4.png", "\xe9.png", "e\u0301-2.png", "y.png")
    ]


def test_import_changes_no_pillow_setting():
    code = (
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS;"
        "import securet2i_core.data.conversion;"
        "assert Image.MAX_IMAGE_PIXELS == limit and 'HEIF' not in Image.OPEN"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
