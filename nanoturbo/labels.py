"""Finding the labels of a data set: in an array file, in dataset.json, or in class directories."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanoturbo.arrays import StoredArray
from nanoturbo.directories import abbreviate_names
from nanoturbo.images import FilePath
from nanoturbo.messages import UserError, check_condition, log_message, wrap_read_errors

TABLE_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
LABEL_EXTENSIONS = {*TABLE_EXTENSIONS, ".json", ".mat", ".npy", ".txt", ".xml"}
LABEL_NAME = re.compile(
    r"label|class|target|categor|annotation|metadata|attr|^(y|train|dataset)(_|\.|$)", re.IGNORECASE
)


class Labels(NamedTuple):
    indices: np.ndarray  # into `names`, one for each image
    names: list[str]
    error: str | None = None  # why they cannot be trained on


def create_labels(source: str, values: np.ndarray, count: int) -> Labels:
    """Each distinct value, an integer or a string, is a class. They are in sorted order."""
    message = (
        f"{source} must hold one label for each of {count:,} images, not {list(values.shape)}."
    )
    check_condition(values.size == count, message)
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(int)
    message = f"The labels in {source} must be integers or strings, not {values.dtype}."
    check_condition(values.dtype.kind in "biuSU", message)
    classes, indices = np.unique(values.ravel(), return_inverse=True)
    if classes.dtype.kind == "S":
        classes = np.strings.decode(classes, "utf-8", "backslashreplace")
    return Labels(indices, [str(value) for value in classes.tolist()])


def find_array_labels(path: Path, arrays: Mapping[str, StoredArray], count: int) -> Labels:
    """The labels of `count` images, given the other `arrays` in `path`."""
    one_class = Labels(np.zeros(count, int), ["0"])
    for key in ("labels", "arr_1"):
        if key in arrays:
            try:
                return create_labels(f"{path} ({key})", arrays[key].array, count)
            except UserError as error:
                return one_class._replace(error=str(error))
    if path.suffix.lower() == ".npy":
        for other in sorted(path.parent.glob("*.npy")):
            if other != path and LABEL_NAME.search(other.name):
                log_message(f"Ignoring {other}; labels must be in one .npz file with the images.")
    keys = [key for key, array in arrays.items() if array.shape in ((count,), (count, 1))]
    keys = keys or [key for key in arrays if LABEL_NAME.search(key)]
    if not keys:
        return one_class
    ambiguous = (
        f"The labels in {path} are ambiguous ({abbreviate_names(keys)}); store them under the key "
        "labels, or remove those arrays to train one class."
    )
    try:
        check_condition(len(keys) == 1, ambiguous)
        labels = create_labels(f"{path} ({keys[0]})", arrays[keys[0]].array, count)
        is_identifier = len(labels.names) == count and not LABEL_NAME.search(keys[0])
        check_condition(not is_identifier, ambiguous)
    except UserError as error:
        return one_class._replace(error=str(error))
    return labels


def read_dataset_json(root: FilePath, json_file: str, files: Sequence[str]) -> Labels:
    """StyleGAN's format: {"labels": [[file, label], ...]}, or {"labels": null} for one class."""
    path = root / json_file
    with wrap_read_errors(str(path), 'JSON of the form {"labels": [[file, label], ...]}'):
        pairs = json.loads(path.read_bytes())["labels"]
        if pairs is None:
            return Labels(np.zeros(len(files), int), ["0"])
        prefix = json_file.removesuffix("dataset.json")
        values = {
            posixpath.normpath(prefix + file.replace("\\", "/")): value
            for file, value in dict(pairs).items()
        }
        if missing := [file for file in files if file not in values]:
            raise UserError(f"{path} has no label for {abbreviate_names(missing, 3)}; add them.")
        return create_labels(str(path), np.array([values[file] for file in files]), len(files))


def find_file_labels(
    root: FilePath, files: Sequence[str], annotations: Sequence[str], directory_labels: Labels
) -> Labels:
    """The labels of `files`: those in a dataset.json above them all, or else `directory_labels`.

    `annotations` are the files in `root` with `LABEL_EXTENSIONS`.
    """
    for json_file in (file for file in annotations if posixpath.basename(file) == "dataset.json"):
        if all(file.startswith(json_file.removesuffix("dataset.json")) for file in files):
            try:
                return read_dataset_json(root, json_file, files)
            except UserError as error:
                return directory_labels._replace(error=str(error))
    if directory_labels.indices.min() < 0:
        path = root / files[int(directory_labels.indices.argmin())]
        message = f"{path} is beside the class directories; move it into one, or remove it."
        return directory_labels._replace(error=message)

    label_files = [
        file
        for file in annotations
        if file.lower().endswith(TABLE_EXTENSIONS) or LABEL_NAME.search(posixpath.basename(file))
    ]
    if label_files and len(directory_labels.names) == 1:
        message = (
            f"{root / label_files[0]} may hold labels, but is not read; make a directory for each "
            f'class, or put a dataset.json in {root} with {{"labels": [[file, label], ...]}}, '
            'or with {"labels": null} to train one class.'
        )
        return directory_labels._replace(error=message)
    stems = {file.rpartition(".")[0] for file in files} if annotations else set()
    captions = [file for file in annotations if file.rpartition(".")[0] in stems]
    if ignored := sorted({*label_files, *captions}):
        log_message(f"Not reading labels or captions from {abbreviate_names(ignored, 3)}.")
    return directory_labels
