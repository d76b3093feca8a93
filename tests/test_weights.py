import argparse
import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from conftest import ROOT
from nanoturbo.messages import UserError
from nanoturbo.weights import (
    DTYPES,
    check_keys,
    count_blocks,
    get_layer,
    get_raw_bytes,
    hash_weights,
    read_weights,
    strip_wrapper_prefixes,
    write_weights,
)

PATH = Path("w.safetensors")


def create_all_dtypes():
    weights = {}
    for name, dtype in DTYPES.items():
        for shape in [(), (0, 3), (3,), (2, 5)]:
            if name != "F4" or shape:
                size = (int(np.prod(shape)) * dtype.itemsize,)
                content = torch.randint(2 if name == "BOOL" else 256, size, dtype=torch.uint8)
                weights[f"é.{name}.{shape}"] = content.view(dtype).view(shape)
    return weights


def describe_weights(weights):
    return {k: (v.dtype, v.shape, bytes(get_raw_bytes(v))) for k, v in weights.items()}


def encode_safetensors(header, data):
    return len(header).to_bytes(8, "little") + header + data


def save_legacy_pickle(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)
    return hashlib.sha256(path.read_bytes()).hexdigest()


class DirectoryCreator:
    """Unpickling this creates the directory `executed`."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_round_trip_is_exact_and_any_truncation_is_an_error():
    expected = create_all_dtypes()
    write_weights(PATH, expected, {"step": 1})
    actual, metadata = read_weights(PATH)
    assert describe_weights(actual) == describe_weights(expected)
    assert metadata == {"format": 1, "step": 1}
    content = PATH.read_bytes()
    for length in [*range(0, len(content), 97), len(content) - 1]:
        PATH.write_bytes(content[:length])
        with pytest.raises(UserError, match="w.safetensors"):
            read_weights(PATH)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=3), st.text(max_size=700))
def test_round_trip_of_noncontiguous_tensors_with_a_transform(shape, text):
    tensor = torch.randn(shape).mT
    write_weights(PATH, {"a": tensor, "b": tensor}, {"text": text}, lambda k, v: v * ord(k))
    weights, metadata = read_weights(PATH)
    assert_close(weights, {"a": 97 * tensor, "b": 98 * tensor}, atol=0, rtol=0)
    assert metadata["text"] == text


def corrupt_bytes(content, rng, limit):
    """Replace a few of the first `limit` bytes, usually with text that JSON accepts."""
    data = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        index = rng.integers(limit)
        filler = rng.choice([b"9", b"0", b"-", b"99999999999", b"[", b""])
        data[index : index + 1] = filler if rng.random() < 0.8 else rng.bytes(1)
    return bytes(data)


def test_corrupt_file_is_read_or_rejected_and_allocates_at_most_its_size(monkeypatch):
    rng = np.random.default_rng(0)
    write_weights(PATH, create_all_dtypes(), {})
    content = PATH.read_bytes()
    length = int.from_bytes(content[:8], "little")
    entry = {"dtype": "U8", "shape": [99], "data_offsets": [0, 99]}
    headers = [corrupt_bytes(content[8 : 8 + length], rng, length) for _ in range(500)]
    headers.append(json.dumps(dict.fromkeys(map(str, range(999)), entry)).encode())
    files = [encode_safetensors(header, content[8 + length :]) for header in headers]
    files += [corrupt_bytes(content, rng, 8) for _ in range(50)]
    sizes = []
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda n, **kwargs: sizes.append(n) or empty(n, **kwargs))
    outcomes = set()
    for data in files:
        PATH.write_bytes(data)
        sizes.clear()
        try:
            assert read_weights(PATH)[0]
            outcomes.add("read")
        except UserError as error:
            assert "w.safetensors" in str(error)
            outcomes.add("rejected")
        assert sum(sizes) <= len(content) - length
    assert outcomes == {"read", "rejected"}


@pytest.mark.peers
def test_files_are_interchangeable_with_the_safetensors_library():
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    weights = create_all_dtypes()
    write_weights(PATH, weights, {}, author="me")
    assert describe_weights(load_file(PATH)) == describe_weights(weights)
    assert safe_open(PATH, "pt").metadata()["author"] == "me"
    save_file(weights, PATH)
    assert describe_weights(read_weights(PATH)[0]) == describe_weights(weights)


@pytest.mark.parametrize("header_size", [0x0280, 0x4B50, 0x3C20])
def test_null_metadata_and_header_sizes_that_resemble_other_signatures(header_size):
    entry = {"dtype": "I8", "shape": [2], "data_offsets": [0, 2]}
    header = json.dumps({"__metadata__": None, "a": entry}).encode().ljust(header_size)
    PATH.write_bytes(encode_safetensors(header, b"\x01\xff"))
    weights, metadata = read_weights(PATH)
    assert (weights["a"].tolist(), metadata) == ([1, -1], {})


def test_newer_format_and_dtype_missing_from_torch_are_errors():
    write_weights(PATH, {}, {"format": 2})
    with pytest.raises(UserError, match="newer nanoturbo"):
        read_weights(PATH)
    header = json.dumps({"a": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}})
    PATH.write_bytes(encode_safetensors(header.encode(), b"123"))
    with pytest.raises(UserError, match="F6_E2M3"):
        read_weights(PATH)


def test_hashes_match_the_released_values():
    weights = {"b": torch.tensor([[1.0]]), "a": torch.tensor([7, 8], dtype=torch.uint8)}
    expected = hashlib.sha256(b"[2]\x07\x08[1, 1]\x00\x00\x80\x3f").hexdigest()[:16]
    assert hash_weights(weights) == expected
    hashes = []
    for name in ("shapes", "fashion", "bounce"):
        weights, _ = read_weights(ROOT / "teachers" / name / "model.safetensors")
        hashes.append(hash_weights({key: value.float() for key, value in weights.items()}))
    assert hashes == ["2bda548b323bf3d7", "315a343ff1980e1b", "db285f2b78eb7492"]


@pytest.mark.parametrize(
    "keys", [["model", "state_dict", "ema"], ["model", "state_dict"], ["model"]]
)
def test_training_checkpoint_gives_its_preferred_weights(keys):
    model = nn.Linear(2, 2)
    checkpoint = {"ema": None, "opt": torch.optim.AdamW(model.parameters()).state_dict()}
    checkpoint["args"] = argparse.Namespace(model="DiT-XL/2", image_size=256)
    checkpoint |= {key: nn.Linear(2, 2).state_dict() for key in keys}
    torch.save(checkpoint, "0400000.pt")
    assert_close(read_weights(Path("0400000.pt"))[0], checkpoint[keys[-1]], atol=0, rtol=0)


def test_wrapper_prefixes_are_stripped():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

    layer = nn.Linear(2, 2)
    wrapped = nn.ModuleDict({"module": torch.compile(nn.Sequential(CheckpointWrapper(layer)))})
    torch.save({key: value.data for key, value in wrapped.named_parameters()}, "w.pt")
    assert_close(read_weights(Path("w.pt"))[0], nn.Sequential(layer).state_dict())
    assert strip_wrapper_prefixes("_orig_mod.module.a._orig_mod.b") == "a.b"
    assert strip_wrapper_prefixes("a.module.my_orig_mod.b") == "a.module.my_orig_mod.b"
    write_weights(PATH, {"a": torch.ones(1), "module.a": torch.zeros(1)}, {})
    with pytest.raises(UserError, match="wrapper prefix"):
        read_weights(PATH)


@pytest.mark.parametrize(
    "value, cause",
    [
        (torch.ones(1), "Tensor, not a state dict"),
        ({"generator": {"a": torch.ones(1)}}, "dict under 'generator'"),
        ({"ema": {"decay": 0.9}, "model": {"a": torch.ones(1)}}, "float under 'decay'"),
    ],
)
def test_other_checkpoint_structures_get_advice(value, cause):
    torch.save(value, "w.pt")
    with pytest.raises(UserError, match=f"{cause}.*state_dict"):
        read_weights(Path("w.pt"))


def test_checkpoint_cannot_run_code():
    path = Path("model.ckpt")
    torch.save({"state_dict": DirectoryCreator()}, path)
    with pytest.raises(UserError, match="Cannot read model.ckpt"):
        read_weights(path)
    save_legacy_pickle(DirectoryCreator(), path)
    for sha256 in (None, "0" * 64):
        with pytest.raises(UserError, match="before torch 1.6"):
            read_weights(path, sha256)
    assert not Path("executed").exists()


def test_legacy_pickle_is_loaded_from_the_bytes_that_match_the_checksum(monkeypatch):
    path = Path("inception.pth")
    expected = nn.Linear(2, 2).state_dict()
    sha256 = save_legacy_pickle(expected, path)
    load = torch.load

    def replace_file_and_load(*args, **kwargs):
        save_legacy_pickle(DirectoryCreator(), path)
        return load(*args, **kwargs)

    monkeypatch.setattr(torch, "load", replace_file_and_load)
    assert_close(read_weights(path, sha256)[0], expected, atol=0, rtol=0)
    assert not Path("executed").exists()


def test_advised_conversion_of_a_legacy_pickle_works():
    expected = nn.Linear(2, 2).state_dict()
    save_legacy_pickle(expected, Path("old.pth"))
    with pytest.raises(UserError) as error:
        read_weights(Path("old.pth"))
    exec(str(error.value).partition("convert it: ")[2])
    assert_close(read_weights(Path("converted.pt"))[0], expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"", "not a safetensors or PyTorch file"),
    ],
)
def test_file_that_is_not_weights_names_the_cause(content, cause):
    PATH.write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_weights(PATH)


@pytest.mark.parametrize(
    "shapes, cause",
    [
        ({"a": [2], "b": [1]}, "b is missing"),
        ({}, "a is unexpected"),
        ({"a": (3,)}, r"a has shape \[2\], expected \[3\]"),
    ],
)
def test_check_keys_names_the_tensor(shapes, cause):
    weights = {"a": torch.ones(2)}
    check_keys(PATH, weights, {"a": torch.Size([2])})
    with pytest.raises(UserError, match=f"w.safetensors.*{cause}"):
        check_keys(PATH, weights, shapes)


def test_count_blocks_and_get_layer():
    model = nn.ModuleDict({"blocks": nn.Sequential(*(nn.Linear(1, 1) for _ in range(11)))})
    assert count_blocks(model.state_dict(), "blocks.") == 11
    assert count_blocks(model.state_dict(), "other.") == 0
    assert_close(get_layer(model.state_dict(), "blocks.10"), tuple(model.blocks[10].parameters()))
