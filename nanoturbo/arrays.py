"""Arrays in .npz and .npy files, read one row at a time: ADM's 50,000 samples are 9.8 GB."""

import math
import weakref
import zipfile
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from nanoturbo.messages import check_condition, wrap_read_errors

EXPECTED_FORMAT = "an .npz or .npy file"
MAX_DEFLATE_RATIO = 1032


class StoredArray:
    """The array in `file`, which is in .npy format and holds at most `byte_count` bytes."""

    def __init__(self, path: Path, name: str, file: IO[bytes], byte_count: int) -> None:
        weakref.finalize(self, file.close)
        self.path = path
        self.file = file
        if np.lib.format.read_magic(file) == (1, 0):
            header = np.lib.format.read_array_header_1_0(file)
        else:
            header = np.lib.format.read_array_header_2_0(file)
        self.shape, self.is_fortran_order, self.dtype = header
        self.data_offset = file.tell()
        is_complete = self.data_offset + math.prod(self.shape) * self.dtype.itemsize <= byte_count
        check_condition(is_complete or self.dtype.hasobject, f"{path} is truncated at {name}.")

    def __getitem__(self, row: int) -> np.ndarray:
        """Not thread-safe. In an .npz file, a backward seek rereads the array from its start."""
        if self.is_fortran_order:  # a row is not contiguous
            return self.array[row]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with wrap_read_errors(self.path, EXPECTED_FORMAT):
            self.file.seek(self.data_offset + row * row_bytes)
            return np.frombuffer(self.file.read(row_bytes), self.dtype).reshape(self.shape[1:])

    @cached_property
    def array(self) -> np.ndarray:
        with wrap_read_errors(self.path, EXPECTED_FORMAT):
            self.file.seek(0)
            return np.lib.format.read_array(self.file)


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays in `path` by key; that of an .npy file is "arr_0". Only headers are read."""
    with wrap_read_errors(path, EXPECTED_FORMAT):
        file_size = path.stat().st_size
        if path.suffix.lower() == ".npy":
            return {"arr_0": StoredArray(path, "arr_0", path.open("rb"), file_size)}
        arrays = {}
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    name = member.filename.removesuffix(".npy")
                    max_ratio = MAX_DEFLATE_RATIO if member.compress_type else 1
                    byte_count = min(member.file_size, file_size * max_ratio)
                    arrays[name] = StoredArray(path, name, archive.open(member), byte_count)
        return arrays
