"""Atomic writes, locks, checks of output paths, and stored paths."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conftest import read_tree
from nanoturbo.files import (
    check_writable,
    decode_stored_path,
    encode_stored_path,
    lock_file,
    read_json,
    write_atomically,
    write_json,
)
from nanoturbo.messages import UserError

PATH_PARTS = st.lists(st.sampled_from(["a", "b c", "é", ".d"]), max_size=3)


def test_failed_write_keeps_the_old_file():
    Path("file").write_bytes(b"old")
    with pytest.raises(OSError), write_atomically(Path("file")) as file:
        file.write(b"half")
        raise OSError("failed")
    assert read_tree(".") == {"file": b"old"}


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps other processes' temporaries")
def test_write_removes_the_temporaries_of_exited_processes_only():
    with subprocess.Popen([sys.executable, "-c", ""]) as exited:
        pass
    Path(f".a[1].json.{exited.pid}.partial/new").mkdir(parents=True)
    kept_names = [f".a[1].json.{os.getppid()}.partial", ".a[1].json.notes.partial"]
    for name in kept_names:
        Path(name).touch()
    write_json(Path("a[1].json"), {"key": 1})
    assert set(read_tree(".")) == {"a[1].json", *kept_names}
    assert read_json(Path("a[1].json")) == {"key": 1}


@pytest.mark.parametrize("text", ["", "{", "[1]", "3"])
def test_invalid_json_error_names_the_file(text):
    Path("bad.json").write_text(text)
    with pytest.raises(UserError, match="Cannot read bad.json as JSON"):
        read_json(Path("bad.json"))


def test_writable_check_creates_nothing_and_names_the_flag():
    check_writable(Path("new/nested"), "--out")
    assert not read_tree(".")
    Path("file").touch()
    Path("link").symlink_to("missing")
    for name in ("file", "link"):
        with pytest.raises(UserError, match=f"--out: .*{name} is not a directory"):
            check_writable(Path(name, "nested"), "--out")


def test_read_only_directory_error_names_the_flag(monkeypatch):
    def raise_permission_error(**options):  # file modes would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_permission_error)
    with pytest.raises(UserError, match="--samples: cannot write to .*Permission denied"):
        check_writable(Path("new"), "--samples")


def test_lock_is_exclusive_until_released():
    path = Path("run/.lock")
    with lock_file(path) as first, lock_file(path) as second:
        assert (first, second) == (True, False)
    with lock_file(path) as third:
        assert third


def test_file_system_without_locks_does_not_block(monkeypatch, capsys):
    class LocklessConnection(sqlite3.Connection):
        def executescript(self, script):
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorcode = sqlite3.SQLITE_IOERR_LOCK  # SQLite's code for ENOSYS
            raise error

    monkeypatch.setattr(sqlite3, "connect", LocklessConnection)
    with lock_file(Path("run/.lock")) as is_available:
        assert is_available
    assert "does not support locks" in capsys.readouterr().err


@given(PATH_PARTS, PATH_PARTS)
def test_stored_path_is_relative_and_follows_a_moved_project(source_parts, file_parts):
    old, new = (Path(name).resolve() for name in ("old", "new"))
    stored = encode_stored_path(str(old.joinpath(*source_parts)), old.joinpath(*file_parts, "f"))
    assert not Path(stored).is_absolute() and "old" not in stored
    decoded = decode_stored_path(stored, new.joinpath(*file_parts, "f"))
    assert decoded == str(new.joinpath(*source_parts))


@pytest.mark.parametrize("name", [None, "shapes", "google/ddpm-cifar10-32"])
def test_names_are_stored_unchanged(name):
    assert encode_stored_path(name, Path("f")) == decode_stored_path(name, Path("f")) == name
