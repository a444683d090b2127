"""An export replaces an earlier one whole or not at all, and never costs a user a file."""

import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from tests.dataset.exports import ALL_TRAIN, contents, export
from tests.dataset.sets import done_entry, write_manifest
from visualgen.dataset.export import swap
from visualgen.errors import RequestError

ADDED = {".git/objects/a": b"history", "LICENSE": b"terms", "train/notes.txt": b"notes"}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "set"
    return write_manifest(folder, [done_entry(folder, row, format="png") for row in range(3)])


@pytest.fixture
def out(folder, tmp_path):
    """An earlier export, to which a user has added files."""
    out = tmp_path / "exports/out"
    export(folder, out, splits=ALL_TRAIN)
    for name, data in ADDED.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)
    return out


def test_a_new_export_replaces_our_files_and_keeps_the_users(folder, out, tmp_path):
    (out / "link").symlink_to(folder)
    (out / "README.md").write_text("my own words")
    said = export(folder, out, splits={"test": 1})
    assert (out / "link").readlink() == folder
    (out / "link").unlink()

    export(folder, tmp_path / "fresh", splits={"test": 1})
    [edited] = out.glob("README.edited-*.md")
    assert contents(out) == contents(tmp_path / "fresh") | ADDED | {edited.name: b"my own words"}
    assert edited.name in said
    assert list(out.parent.iterdir()) == [out]


def test_a_failure_midway_leaves_the_earlier_export(folder, out, monkeypatch):
    def disk_is_full(*_):
        raise OSError("No space left on device")

    before = contents(out)
    monkeypatch.setattr(shutil, "copyfile", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        export(folder, out)
    assert contents(out) == before
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("renames", range(1, 6))
def test_a_kill_during_the_swap_is_mended_by_the_next_export(folder, out, tmp_path, monkeypatch, renames):
    """The folders are copied as they are after each rename, which is what a kill then would leave."""
    done = []
    rename = Path.rename

    def rename_and_copy(path, target):
        done.append(rename(path, target))
        if len(done) == renames:
            shutil.copytree(out.parent, tmp_path / "killed")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_copy)
        export(folder, out, splits={"test": 1})
    export(folder, tmp_path / "killed/out", splits={"test": 1})
    assert contents(tmp_path / "killed") == contents(out.parent)
    assert ADDED.items() <= contents(out).items()


def test_a_users_file_in_the_way_stops_the_export(folder, out):
    (out / "test").write_text("mine")
    before = contents(out)
    with pytest.raises(RequestError, match="test is not from an export"):
        export(folder, out, splits={"test": 1})
    assert contents(out) == before


def test_places_that_would_be_harmed_are_refused(folder, out, tmp_path, monkeypatch):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/README.md").write_text("mine")
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer" / swap.MARKER).write_text('{"format": 2}')
    (tmp_path / "link").symlink_to(folder)
    before = contents(tmp_path)
    monkeypatch.chdir(out / "train")
    for place, message in {
        tmp_path / "theirs": "is not an earlier export",
        tmp_path / "theirs/README.md": "is a file",
        tmp_path / "newer": "from a newer visualgen",
        tmp_path / "link": "would replace the set",
        tmp_path: "would replace the set",
        folder / "files/out": "among the files of the set",
        out: "cannot run from within",
    }.items():
        with pytest.raises(RequestError, match=message):
            export(folder, place)
    assert contents(tmp_path) == before


def test_an_empty_folder_a_link_and_a_place_inside_the_set_will_do(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "empty")
    export(folder, tmp_path / "link")
    export(folder, folder / "export")
    assert (tmp_path / "link").is_symlink()
    assert contents(tmp_path / "empty") == contents(folder / "export")


def test_two_exports_cannot_write_to_one_place(folder, out):
    with FileLock(out.parent / ".out.exporting/lock"), pytest.raises(RequestError, match="another export is writing"):
        export(folder, out)
