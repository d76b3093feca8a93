"""Weight files: read safetensors and PyTorch files, write safetensors, and hash tensors.

A safetensors file is the length of its header (8 bytes), a JSON header, then each tensor's bytes.
"""

import argparse
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoturbo.files import FORMAT, write_atomically
from nanoturbo.messages import UserError, check_condition, wrap_read_errors

type Weights = dict[str, Tensor]

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,  # torch counts pairs of values; the header counts values
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CHECKPOINT_KEYS = ("ema", "state_dict", "model")  # where trainers store weights, by preference
HTML_START = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|meta|script)")


def get_raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Identify weights or images by their shapes and bytes. Stored files record this value."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(list(tensor.shape)).encode())
        digest.update(get_raw_bytes(tensor))
    return digest.hexdigest()[:16]


def hash_weights(weights: Weights) -> str:
    return hash_tensors(weights[key] for key in sorted(weights))


def count_blocks(weights: Weights, prefix: str) -> int:
    """The number of distinct names that follow `prefix` in the keys."""
    suffixes = (key.removeprefix(prefix) for key in weights if key.startswith(prefix))
    return len({suffix.partition(".")[0] for suffix in suffixes})


def get_layer(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def strip_wrapper_prefixes(name: str) -> str:
    """Remove what torch.compile, activation checkpointing and DDP add to a module's name."""
    return re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)\.", "", name).removeprefix("module.")


def check_keys(
    path: Path | str, weights: Weights, expected_shapes: Mapping[str, Sequence[int]]
) -> None:
    """Raise unless `weights` has exactly the keys and shapes of `expected_shapes`."""
    problem = f"{path} does not match the model's layout"
    for key, shape in expected_shapes.items():
        check_condition(key in weights, f"{problem}: tensor {key} is missing.")
        actual_shape = list(weights[key].shape)
        message = f"{problem}: tensor {key} has shape {actual_shape}, expected {list(shape)}."
        check_condition(actual_shape == list(shape), message)
    for key in weights:
        check_condition(key in expected_shapes, f"{problem}: tensor {key} is unexpected.")


def write_weights(
    path: Path,
    weights: Weights,
    metadata: dict[str, Any],
    transform: Callable[[str, Tensor], Tensor] | None = None,
    **header_strings: str,
) -> None:
    """Write a safetensors file.

    `transform(key, tensor)` replaces each tensor as it is written, keeping its shape and dtype.
    `header_strings` are metadata for other tools.
    """
    metadata_json = json.dumps({"format": FORMAT, **metadata})
    header: dict[str, Any] = {
        "__metadata__": {"format": "pt", "nanoturbo": metadata_json, **header_strings}
    }
    # Descending item size keeps every tensor aligned.
    weights = dict(sorted(weights.items(), key=lambda item: -item[1].itemsize))
    offset = 0
    for key, tensor in weights.items():
        dtype = DTYPE_NAMES[tensor.dtype]
        shape = list(tensor.shape)
        if dtype == "F4":
            shape[-1] *= 2
        span = [offset, offset + tensor.nbytes]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        offset += tensor.nbytes
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with write_atomically(path) as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for key, tensor in weights.items():
            file.write(get_raw_bytes(transform(key, tensor) if transform else tensor))


def read_weights(path: Path, sha256: str | None = None) -> tuple[Weights, dict[str, Any]]:
    """The tensors of a safetensors or PyTorch file, and the metadata given to `write_weights`.

    A file from before torch 1.6 can run code when loaded, so it must have the checksum `sha256`.
    """
    check_condition(path.is_file(), f"There is no weights file at {path}.")
    metadata: dict[str, Any] = {}
    with wrap_read_errors(path, "weights"):
        with path.open("rb") as file:
            signature = file.read(512)
        check_not_placeholder(path, signature)
        if is_safetensors(path):
            weights, metadata = read_safetensors(path)
        elif signature.startswith(b"PK"):
            with torch.serialization.safe_globals([argparse.Namespace]):
                checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
            weights = select_weights(path, checkpoint)
        elif signature.startswith(b"\x80"):
            weights = select_weights(path, read_legacy_pickle(path, sha256))
        else:
            raise UserError(f"Cannot read {path}: it is not a safetensors or PyTorch file.")
    stripped = {strip_wrapper_prefixes(key): tensor for key, tensor in weights.items()}
    message = f"{path} holds tensors both with and without a wrapper prefix; save only one model."
    check_condition(len(stripped) == len(weights), message)
    return stripped, metadata


def check_not_placeholder(path: Path, signature: bytes) -> None:
    message = f"{path} is an HTML page, not weights; delete it and download the file itself."
    check_condition(not HTML_START.match(signature), message)
    message = f"{path} is a Git LFS pointer, not weights; run `git lfs pull` to get the file."
    check_condition(not signature.startswith(b"version https://git-lfs"), message)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, str], int]:
    """A safetensors file's tensor entries, its header strings, and the offset of its data."""
    message = f"{path} is truncated or corrupt: its header does not match its size."
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        data_size = path.stat().st_size - 8 - header_size
        check_condition(data_size >= 0, message)
        entries = json.loads(file.read(header_size))
    header_strings = entries.pop("__metadata__", None) or {}
    # Spans that are disjoint and inside the file bound the memory that a reader allocates.
    spans = sorted(entry["data_offsets"] for entry in entries.values())
    offsets = [0, *itertools.chain(*spans), data_size]
    check_condition(offsets == sorted(offsets), message)
    return entries, header_strings, 8 + header_size


def read_safetensors(path: Path) -> tuple[Weights, dict[str, Any]]:
    entries, header_strings, data_offset = read_header(path)
    metadata = json.loads(header_strings.get("nanoturbo", "{}"))
    check_condition(metadata.get("format", 0) <= FORMAT, f"{path} needs a newer nanoturbo.")
    weights = {}
    with path.open("rb") as file:
        for key, entry in entries.items():
            dtype = entry["dtype"]
            check_condition(dtype in DTYPES, f"{path}: torch has no dtype {dtype} for {key}.")
            shape = entry["shape"]
            if dtype == "F4":
                shape[-1] //= 2
            start, end = entry["data_offsets"]
            buffer = torch.empty(end - start, dtype=torch.uint8)
            file.seek(data_offset + start)
            file.readinto(buffer.numpy().data)
            weights[key] = buffer.view(DTYPES[dtype]).view(shape)
    return weights, metadata


def read_legacy_pickle(path: Path, sha256: str | None) -> object:
    """The file is read once, so the bytes that are unpickled are the bytes that were hashed."""
    content = path.read_bytes() if sha256 else b""
    check_condition(
        hashlib.sha256(content).hexdigest() == sha256,
        f"{path} is a pickle in the format before torch 1.6, which can run code, and does not "
        "match a pinned checksum. If you trust it, convert it: "
        f"torch.save(torch.load({str(path)!r}, 'cpu', weights_only=False), 'converted.pt')",
    )
    return torch.load(io.BytesIO(content), "cpu", weights_only=False)


def select_weights(path: Path, checkpoint: object) -> Weights:
    """The state dict inside a training checkpoint, or `checkpoint` if it is one itself."""
    advice = "save only the weights, with torch.save(model.state_dict(), FILE)."
    if not isinstance(checkpoint, dict):
        raise UserError(f"{path} holds a {type(checkpoint).__name__}, not a state dict; {advice}")
    candidates = (checkpoint.get(key) for key in CHECKPOINT_KEYS)
    weights = next((value for value in candidates if isinstance(value, dict) and value), checkpoint)
    for key, value in weights.items():
        message = f"{path} holds a {type(value).__name__} under {key!r}, not a tensor; {advice}"
        check_condition(isinstance(value, Tensor), message)
    return weights
