"""Errors, notices and progress bars for the user. All of them go to standard error."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm


class UserError(Exception):
    """An error that the user can correct. A command prints its message, with no traceback."""


def check_condition(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def wrap_read_errors(path: Path | str, expected_format: str) -> Iterator[None]:
    """Convert any exception from decoding `path` into a `UserError` that names the file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UserError(f"Cannot read {path} as {expected_format} ({reason}).") from error


def log_message(message: str) -> None:
    """Print `message` above any progress bar. Under torchrun, only rank 0 prints."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message, sys.stderr)


def show_progress[T](items: Iterable[T], title: str, count: int) -> Iterable[T]:
    return tqdm(items, title, count, leave=False, unit="image", disable=None)
