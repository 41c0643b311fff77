import csv
import io
import os
import tempfile
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from securet2i_core.data import discovery
from securet2i_core.data.discovery import list_entries, list_images
from securet2i_core.data.image_io import load_images
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.storage import format_path

property_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
file_names = st.text(
    st.sampled_from("ab #,;|\t\"'[]*?%&\\\u2028\x0c写é"), min_size=1, max_size=6
).map(lambda stem: f"{stem}-1.png")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_images("a.png", "my photos/b.png")


def create_images(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(path, "PNG")


def list_names(*sources, **options):
    return [os.path.relpath(path.path) for path in list_images(sources, **options)]


def write_list(text, name="list.txt"):
    Path(name).write_bytes(text.encode())
    return name


def test_directory_is_searched_through_links_and_cycles():
    create_images("photos/.hidden/c.png", "photos/image.txt", "photos/README")
    os.symlink("../my photos", "photos/link")
    os.symlink(".", "photos/loop")
    expected = [".hidden/c.png", "README", "image.txt", "link/b.png"]
    assert list_names("photos") == [f"photos/{name}" for name in expected]


def test_metadata_is_skipped_and_counted(capsys):
    names = ["b.txt", "b.json", "b.png.xmp", "README", "README.md", ".DS_Store", "._b.png"]
    for name in [*names, "Thumbs.db", ".gitignore"]:
        Path("my photos", name).write_text("BMW on a road")
    create_images("my photos/.git/c.png", "my photos/.ipynb_checkpoints/b-checkpoint.png")
    assert list_names("my photos") == ["my photos/b.png"]
    assert "Skipped 11 metadata" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["x.cr3", "x.mp4", "x.pdf", "x.zip", "x.svg", "x"])
def test_file_that_may_hold_a_picture_is_named(name):
    Path("my photos", name).write_text("content")
    with pytest.raises(UserError, match=f"{name}: not an image"):
        load_images(list_images(["my photos"]), 2)


@pytest.mark.parametrize("name", ["pipe.png", "pipe.txt"])
def test_fifo_is_named(name):
    os.mkfifo(f"my photos/{name}")
    for source in ("my photos", f"my photos/{name}"):
        with pytest.raises(UserError, match=f"{name}: not a regular file"):
            list_images([source])


def test_broken_link_is_named():
    os.symlink("missing", "my photos/c.png")
    with pytest.raises(UserError, match=r"c\.png: broken symbolic link to missing"):
        list_images(["my photos"])


def test_limit_counts_distinct_files(monkeypatch):
    monkeypatch.setattr(discovery, "MAX_FILES", 2)
    source = write_list("my photos\n" * 101 + "a.png")
    assert list_names(source) == ["my photos/b.png", "a.png"]
    create_images("my photos/c.png")
    with pytest.raises(UserError, match="more than the limit of 2"):
        list_images([source])


@pytest.mark.parametrize(
    "line",
    [
        "\ufeff  my photos/b.png \r\n\r\n",
        '"{}/my photos/b.png"',
        "'my photos/b.png'",
        "my photos\\b.png",
        ".\\my photos\\b.png",
        "my\\ photos/b.png",
        "file://{}/my%20photos/b.png",
        "my photos/",
    ],
)
def test_pasted_path_is_read(tmp_path, line):
    assert list_names(write_list(line.format(tmp_path), "list.TXT")) == ["my photos/b.png"]


def test_relative_path_starts_from_the_list_or_the_working_directory():
    source = write_list("b.png\na.png", "my photos/list.txt")
    assert list_names(source) == ["my photos/b.png", "a.png"]
    create_images("b.png")
    with pytest.raises(UserError, match=r"line 1: b\.png could be"):
        list_images([source])


def test_parent_of_a_linked_directory_is_resolved_as_the_os_does():
    create_images("real/a.png", "real/lists/c.png")
    os.symlink("real/lists", "link")
    assert list_names(write_list("../a.png", "link/list.txt"), "link/../a.png") == ["real/a.png"]


def test_comment_lines_are_counted(capsys):
    create_images("#2 fan.png")
    source = write_list("#1 fan.png\n#2 fan.png\n# see x://y\n#z/../a.png")
    assert list_names(source) == ["#2 fan.png"]
    assert "skipped 3 comment line(s): 1, 3, 4" in capsys.readouterr().err


def test_known_path_need_not_exist(tmp_path):
    known_paths = {str(tmp_path / name) for name in ("x.png", "my photos/y.png")}
    source = write_list("y.png", "my photos/list.txt")
    assert list_names("x.png", source, known_paths=known_paths) == ["x.png", "my photos/y.png"]


@pytest.mark.parametrize(
    "text",
    [
        "path,id\na.png,007\nmy photos,\n",
        "\ufeffID;Note;File Name\r\n007;x,y,z;a.png\r\n;;\r\n;;my photos\r\n",
        'Requests, 2026\n\n"id"\t"path"\n"007"\t"a.png"\n# comment\n\tmy photos/b.png',
        "sep=|\npath | id \na.png | 007\npath|id\nmy photos\na.png|",
    ],
)
def test_csv_list_gives_paths_and_ids(text):
    entries = list_entries([write_list(text, "list.csv")])
    assert [(entry.path.name, entry.id) for entry in entries] == [("a.png", "007"), ("b.png", None)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.txt", "a.png\nmissing.png", r"line 2: missing\.png does not exist"),
        ("list.txt", "a.png\nempty", "line 2: .*empty: holds no images"),
        ("list.txt", "# comment", "holds no images"),
        ("list.txt", "my photos/*.png", "glob patterns are not expanded"),
        ("list.txt", "C:\\photos\\a.png", "Windows path"),
        ("list.txt", "path,id\na.png,1", r"must be a \.csv file"),
        ("list.txt", "list.txt", "is a list"),
        ("list.txt", "a\0.\0p\0", "not UTF-8"),
        ("list.csv", "a.png,image\nmy photos,x", "line 1: more cells"),
        ("list.csv", "a.png\npath\nmy photos", "line 1: .*above the header"),
        ("list.csv", "missing.png\npath\nmy photos", "line 1: .*above the header"),
        ("list.csv", "path,id\n,7\na.png,8", "line 2: the `path` cell is empty"),
        ("list.csv", "id,path\n#7,missing.png\n8,a.png", "line 2: .*does not exist"),
        ("list.csv", 'path,note\na.png,"open\nmy photos,x', "not valid CSV"),
        ("list.csv", "image,file\na.png,my photos", "expected one `path` column"),
        ("list.csv", "path,id\na.png,1\na.png,2", "two ids, '1' and '2'"),
    ],
)
def test_invalid_list_is_one_error(name, text, message):
    os.mkdir("empty")
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list_images([write_list(text, name)])


@property_settings
@given(st.lists(file_names, min_size=1, max_size=4, unique=True), st.sampled_from([None, *",;\t"]))
def test_list_of_any_file_names_is_read_exactly(names, delimiter):
    directory = Path(tempfile.mkdtemp(dir=".")).absolute()
    create_images(*(directory / name for name in names))
    if delimiter:
        writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter)
        writer.writerows([("id", "path"), *enumerate(names)])
        source = write_list(buffer.getvalue(), f"{directory}/list.csv")
    else:
        source = write_list("\r\n".join(names), f"{directory}/list.txt")
    assert [path.name for path in list_images([source])] == names


@property_settings
@given(
    st.lists(st.sampled_from(["a.png", "path", "id", "x://", "~", *"#,;\"'\n\r\t \\*\ufeff"])),
    st.sampled_from(["list.txt", "list.csv"]),
)
def test_any_list_gives_existing_files_or_a_user_error(tmp_path, monkeypatch, tokens, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    with suppress(UserError):
        paths = list_images([write_list("".join(tokens), name)])
        assert paths and all(path.path.startswith(str(tmp_path)) for path in paths)


def test_url_is_read_and_its_credentials_are_not_shown(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://alice:SECRET@127.0.0.1:{server.server_port}/{{}}?signature=SECRET"
            paths = list_images([url.format("a.png"), write_list(f'"{url.format("a.png")}"')])
            assert load_images(paths, 2).shape == (1, 3, 2, 2)
            with pytest.raises(UserError, match=r"missing\.png") as error:
                list_images([url.format("missing.png")])
        finally:
            server.shutdown()
    assert "SECRET" not in format_path(paths[0]) + str(error.value)
