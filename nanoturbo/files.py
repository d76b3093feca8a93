"""Safe file output: atomic writes, locks, early checks of output paths, and stored paths."""

import errno
import glob
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from nanoturbo.messages import UserError, check_condition, log_message, wrap_read_errors

FORMAT = 1  # the version of every stored file: weights, adapters, runs, statistics and manifests


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """A hidden sibling of `path` for the caller to fill and rename; it is deleted on exit.

    Those that killed processes left for the same `path` are deleted first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_temporaries(path.parent, glob.escape(path.name))
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
    finally:
        remove_path(temporary_path)


def remove_stale_temporaries(directory: Path, name_pattern: str = "*") -> None:
    for path in directory.glob(f".{name_pattern}.*.partial"):
        process_id = path.suffixes[-2][1:]
        if process_id.isdecimal() and not is_other_process_running(int(process_id)):
            remove_path(path)


def is_other_process_running(process_id: int) -> bool:
    if process_id == os.getpid():
        return False  # containers reuse process ids
    if os.name == "nt":
        return True  # os.kill would terminate it
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only if the block completes."""
    try:
        with reserve_temporary_path(path) as temporary_path:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps an OSError in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(f"No disk space to write {path}; free some and run again.") from error
        raise


def write_json(path: Path, value: dict[str, Any]) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "JSON"):
        return dict(json.loads(path.read_bytes()))


def check_writable(directory: Path, flag: str) -> None:
    """Raise unless files can be created in `directory`, which need not exist yet."""
    directory = directory.absolute()
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    check_condition(existing.is_dir(), f"{flag}: {existing} is not a directory.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"{flag}: cannot write to {existing} ({error.strerror}).") from error


@contextmanager
def lock_file(path: Path, timeout: float = 0) -> Iterator[bool]:
    """Lock `path` exclusively. Yields False if another process still holds it after `timeout` s.

    SQLite's is the one portable lock in the standard library that is released when its process
    is killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with closing(sqlite3.connect(path, timeout=timeout)) as connection:
        is_available = True
        try:
            connection.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            is_available = error.sqlite_errorcode != sqlite3.SQLITE_BUSY
            if is_available:
                log_message(f"{path.parent} does not support locks; continuing without one.")
        yield is_available


def encode_stored_path(source: str | None, file: Path) -> str | None:
    """The form of `source` to store in `file`: an absolute path becomes relative to that file,
    starting with ./ or ../, and a name such as "shapes" is unchanged."""
    if source is None or not Path(source).is_absolute():
        return source
    directory = file.resolve().parent
    if Path(source).drive != directory.drive:
        return f"./{Path(source).name}"
    relative_path = Path(source).relative_to(directory, walk_up=True).as_posix()
    return relative_path if relative_path.startswith("../") else f"./{relative_path}"


def decode_stored_path(source: str | None, file: Path) -> str | None:
    """The inverse of `encode_stored_path`. A stored absolute path is unchanged."""
    if source is None or not source.startswith(("./", "../")):
        return source
    return str((file.resolve().parent / source).resolve())
