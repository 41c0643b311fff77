import os
import stat
import uuid

import numpy as np
import pytest
from safetensors.numpy import save_file
from upath import UPath

from securet2i_core.utils import storage
from securet2i_core.utils.errors import UserError
from securet2i_core.utils.output_directory import OutputDirectory


@pytest.fixture
def remote_root():
    root = storage.resolve_path(f"memory://{uuid.uuid4().hex}")
    yield root
    storage.remove_path(root)


@pytest.fixture(params=[0o022, 0o027], ids=oct)
def umask(request):
    previous = os.umask(request.param)
    yield request.param
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("private", [False, True])
def test_private_files_are_owner_only_and_others_follow_the_umask(tmp_path, umask, private):
    tensors = {"weight": np.zeros(1)}
    with storage.atomic_directory(UPath(tmp_path, "model"), private=private) as directory:
        (directory / "unet").mkdir()
        save_file(tensors, directory / "unet" / "weights.safetensors")
    with storage.atomic_file(UPath(tmp_path, "vae.safetensors"), private) as file:
        save_file(tensors, file)
    storage.write_record(UPath(tmp_path, "record.json"), {}, private)
    storage.copy_directory(UPath(tmp_path, "model"), UPath(tmp_path, "copy"), private)
    paths = list(tmp_path.rglob("*"))
    mask = 0o077 if private else umask
    assert len(paths) == 8
    assert {get_mode(path) for path in paths if path.is_file()} == {0o666 & ~mask}
    assert {get_mode(path) for path in paths if path.is_dir()} == {0o777 & ~mask}


def test_work_directory_is_private_and_locked(tmp_path, umask):
    output = OutputDirectory(UPath(tmp_path, "run"), "done")
    with output.acquire_lock():
        assert get_mode(output.work_directory.path) == 0o700
        with pytest.raises(UserError, match="another run"), output.acquire_lock():
            pass
    assert not output.work_directory.exists()


def test_interrupted_upload_is_incomplete_until_it_is_repeated(remote_root, monkeypatch):
    target = remote_root / "entry"

    def upload(*names):
        with storage.atomic_directory(target, lambda: storage.is_complete(target)) as directory:
            for name in names:
                (directory / name).write_text(name)

    def put_file_then_interrupt(source, destination, put_file=target.fs.put_file):
        put_file(source, destination)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(target.fs, "put_file", put_file_then_interrupt)
        upload("stale-a", "stale-b")
    assert target.exists() and not storage.is_complete(target)
    with pytest.raises(UserError, match="incomplete"):
        storage.fetch_directory(target)
    upload("a", "b")
    assert storage.is_complete(target)
    assert sorted(os.listdir(storage.fetch_directory(target))) == ["a", "b"]


@pytest.mark.parametrize("name", ["run[1]", "run*"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_paths_are_not_glob_patterns(tmp_path, remote_root, is_remote, name):
    root = remote_root if is_remote else UPath(tmp_path)
    for run in (name, "run1"):
        storage.write_file(root / run / ".work" / "file", run)
    assert (storage.fetch_directory(root / name) / ".work" / "file").read_text() == name
    storage.remove_path(root / name / ".work")
    assert not (root / name / ".work" / "file").exists()
    assert (root / "run1" / ".work" / "file").read_text() == "run1"


def test_removing_a_link_keeps_its_target(tmp_path):
    storage.write_file(UPath(tmp_path, "photos", "a"), "a")
    (tmp_path / "link").symlink_to("photos")
    storage.remove_path(UPath(tmp_path, "link"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "photos"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": "3"}', "positive integer, got '3'"),
        ('{"format_version": true}', "positive integer, got True"),
        ('{"format_version": null}', "positive integer, got None"),
        ('{"format_version": 0}', "positive integer, got 0"),
        ('{"format_version": 999}', "upgrade securet2i"),
        ('{"format_version": 1}', "images is missing"),
        ("{}", "format_version is missing"),
        ("[3]", "expected a JSON object"),
        ('{"format_', "not valid JSON"),
        (None, "no such file"),
    ],
)
def test_malformed_record_is_one_error(tmp_path, content, message):
    path = UPath(tmp_path, "record.json")
    if content is not None:
        path.write_text(content)
    with pytest.raises(UserError, match=f"record.json: .*{message}"):
        storage.read_record(path, ("images",))


def test_cache_key_depends_on_the_package_version_but_not_the_format_version(monkeypatch):
    key = storage.compute_cache_key("a")
    monkeypatch.setattr(storage, "FORMAT_VERSION", 999)
    assert storage.compute_cache_key("a") == key != storage.compute_cache_key("b")
    monkeypatch.setattr(storage, "get_package_version", lambda: "999")
    assert storage.compute_cache_key("a") != key


def test_remote_driver_error_is_a_user_error(remote_root, monkeypatch):
    def raise_driver_error(*arguments, **options):
        raise RuntimeError("Unable to locate credentials")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="locate credentials"):
        patch.setattr(remote_root.fs, "exists", raise_driver_error)
        OutputDirectory(remote_root, "done").check_available()


@pytest.mark.parametrize("name", ["", "a\0b", "unknown://a"])
def test_invalid_path_is_a_user_error(name):
    with pytest.raises(UserError):
        storage.resolve_path(name)
