"""Listing the files of a directory or zip archive, and deriving classes from its layout."""

import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nanoturbo.images import FilePath, is_own_image
from nanoturbo.messages import UserError, check_condition, log_message, wrap_read_errors

type Parts = tuple[str, ...]  # a path relative to the root
type Entries = tuple[Collection[str], Collection[str]]  # the subdirectories and files in one

IGNORED_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}
RUN_SIGNATURE = ("config.json", {"format", "save_every"})
SAMPLES_SIGNATURE = ("manifest.json", {"nanoturbo_files"})
OWN_NAME_IN_RUNS = re.compile(r"probe-.*\.png|curves\.csv")  # default outputs, marked or not
OWN_IMAGE_NAME = re.compile(r"probe-.*\.png|.*-grid\.png|.*\.gif")  # the files checked for a mark
SPLIT_NAME = re.compile(  # train, Validation, test_set, seg_train, val2017, trainA and so on
    r"(?:.*[-_ .])?(train|val|dev|eval|test)(?:ing|id|idation|uation)?"
    r"[-_ ]?(?:set|split|data|images|imgs|\d+|[ab])?",
    re.IGNORECASE,
)


def open_zip(path: Path) -> zipfile.Path:
    with wrap_read_errors(path, "a zip archive"):
        root = zipfile.Path(path)
    has_backslashes = any("\\" in name for name in root.root.namelist())
    check_condition(not has_backslashes, f"{path} has backslashes in its paths; extract it first.")
    return root


def index_zip(root: zipfile.Path) -> dict[Parts, Entries]:
    """The entries of every directory in one pass; each `iterdir` would scan the whole archive."""
    index: dict[Parts, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for member_name in root.root.namelist():
        *parts, name = member_name.split("/")
        if name:
            index[tuple(parts)][1].add(name)
        else:  # `zipfile.Path` lists every directory, including the implied ones
            index[tuple(parts[:-1])][0].add(parts[-1])
    return defaultdict(lambda: ((), ()), index)


def scan_directory(directory: Path) -> Entries:
    is_cycle = directory.resolve() in (parent.resolve() for parent in directory.parents)
    check_condition(not is_cycle, f"{directory} links back to a parent directory; remove the link.")
    with wrap_read_errors(directory, "a directory"):
        entries = list(os.scandir(directory))
        subdirectories = {entry.name for entry in entries if entry.is_dir()}
    return subdirectories, {entry.name for entry in entries} - subdirectories


def has_signature(directory: FilePath, signature: tuple[str, set[str]]) -> bool:
    """Whether `directory` holds a JSON file with the name and the keys in `signature`."""
    name, keys = signature
    try:
        with wrap_read_errors(name, "JSON"):
            content = json.loads((directory / name).read_bytes())
    except UserError:
        return False
    return isinstance(content, dict) and keys <= content.keys()


def is_own_file(directory: FilePath, name: str) -> bool:
    if OWN_NAME_IN_RUNS.fullmatch(name) and directory.name == "runs":
        return True
    return bool(OWN_IMAGE_NAME.fullmatch(name)) and is_own_image(directory / name)


def list_files(root: FilePath, extensions: Iterable[str]) -> Iterator[tuple[Parts, list[str]]]:
    """Each directory in `root` that has files with `extensions`: its parts, and their sorted names.

    Hidden entries are omitted, as are our own runs, samples, grids and GIFs below `root`.
    """
    message = f"{root} is a run directory, not data; give a directory of images."
    check_condition(not has_signature(root, RUN_SIGNATURE), message)
    zip_index = index_zip(root) if isinstance(root, zipfile.Path) else {}
    suffixes = tuple(extensions)

    def visit_directory(parts: Parts) -> Iterator[tuple[Parts, list[str]]]:
        directory = root.joinpath(*parts)
        if parts and any(has_signature(directory, s) for s in (RUN_SIGNATURE, SAMPLES_SIGNATURE)):
            return
        entries = scan_directory(directory) if isinstance(directory, Path) else zip_index[parts]
        subdirectories, names = entries
        names = [name for name in names if name[0] != "." and name.lower().endswith(suffixes)]
        if names := sorted(name for name in names if not is_own_file(directory, name)):
            yield parts, names
        for name in sorted(subdirectories):
            if not name.startswith(".") and name not in IGNORED_DIRECTORIES:
                yield from visit_directory((*parts, name))

    return visit_directory(())


def get_file_size(path: FilePath) -> int:
    """The size in bytes, or 0 for a file that is missing."""
    if isinstance(path, zipfile.Path):
        return path.root.getinfo(path.at).file_size
    try:
        return path.stat().st_size
    except OSError:
        return 0


def abbreviate_names(names: Sequence[str], limit: int = 10) -> str:
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


class Classes(NamedTuple):
    labels: dict[Parts, int]  # omits unused splits; -1 is the parent of the class directories
    names: list[str]
    split: str | None  # the directory of the split in use, relative to the root


def find_training_split(parent: FilePath, directories: Collection[Parts]) -> str | None:
    """The name of the training split, if the first parts of `directories` are splits.

    One name such as "train" may be a class. It is a split if it has subdirectories, or if a split
    of another kind is beside it.
    """
    names = sorted({parts[0] if parts else "." for parts in directories})
    kinds = {name: match[1].lower() for name in names if (match := SPLIT_NAME.fullmatch(name))}
    is_nested = any(len(parts) > 1 and parts[0] in kinds for parts in directories)
    if len(names) == 1 or not (is_nested or len(set(kinds.values())) > 1):
        return None
    candidates = [name for name, kind in kinds.items() if kind == "train"]
    check_condition(
        len(candidates) == 1 and len(kinds) == len(names),
        f"The splits in {parent} are ambiguous ({abbreviate_names(names)}); give one directory, "
        f"such as {parent / (candidates or list(kinds))[0]}, or rename those that are classes.",
    )
    ignored = abbreviate_names([name for name in names if name != candidates[0]])
    log_message(f"Using the split {parent / candidates[0]}, and not {ignored}.")
    return candidates[0]


def assign_classes(root: FilePath, directories: Iterable[Parts]) -> Classes:
    """Label `directories`, those below `root` that hold the items (images or clips).

    Descend through the training split and through any directory that has no sibling. The
    subdirectories at the level reached are the classes, in sorted order; with none there is one.
    """
    suffixes = {parts: parts for parts in directories}  # each path below `prefix`
    prefix: Parts = ()
    split = None
    while True:
        if split_name := find_training_split(root.joinpath(*prefix), suffixes.values()):
            suffixes = {key: parts for key, parts in suffixes.items() if parts[0] == split_name}
            split = "/".join((*prefix, split_name))
        first_parts = {parts[:1] for parts in suffixes.values()}
        if len(first_parts) != 1 or first_parts == {()}:
            break
        prefix += first_parts.pop()
        suffixes = {key: parts[1:] for key, parts in suffixes.items()}
    names = sorted(parts[0] for parts in first_parts if parts)
    if not names:
        return Classes(dict.fromkeys(suffixes, 0), [prefix[-1] if prefix else "0"], split)
    indices = {name: index for index, name in enumerate(names)}
    labels = {key: indices[parts[0]] if parts else -1 for key, parts in suffixes.items()}
    return Classes(labels, names, split)
