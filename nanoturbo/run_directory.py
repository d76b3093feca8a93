"""Choosing the directory of a run: the one that holds the same run already, or a new one."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from nanoturbo.cli import get_flags, is_flag_set
from nanoturbo.configs import TrainingConfig
from nanoturbo.datasets import TrainingSet
from nanoturbo.distributed import get_world_size
from nanoturbo.files import FORMAT, encode_stored_path, read_json
from nanoturbo.messages import check_condition, log_message, wrap_read_errors


def get_weights_path(directory: Path, step: int) -> Path:
    return directory / "weights" / f"step-{step:06}.safetensors"


def list_saved_weights(directory: Path) -> dict[int, Path]:
    """The weights that a run has exported, by ascending step. Other files are ignored."""
    paths = directory.glob("weights/*")
    matches = [(re.fullmatch(r"step-(\d+)\.safetensors", path.name), path) for path in paths]
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


class RunIdentity:
    """The flags and the hashes of the inputs that make two commands the same run."""

    def __init__(
        self,
        config: TrainingConfig,
        inputs: Mapping[str, str],
        images: TrainingSet | None,
        unused_flags: Iterable[str],
    ) -> None:
        self.config = config
        self.images = images
        self.flags = {field.name: (field, flag) for field, flag in get_flags(config)}
        values = {name: getattr(config, name) for name in self.flags}
        self.record = json.loads(json.dumps({"format": FORMAT, **values, **inputs}))
        if images:
            self.record["images"] = images.fingerprint
        mutable_flags = [name for name, (_, flag) in self.flags.items() if flag.mutable_on_resume]
        self.mutable_keys = {*mutable_flags, *unused_flags}

    def get_legacy_values(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The values in effect for the flags that were added after `stored` was written."""
        return {
            name: field.default if flag.legacy_value is None else flag.legacy_value
            for name, (field, flag) in self.flags.items()
            if name not in stored and name not in self.mutable_keys
        }

    def find_difference(self, stored: dict[str, Any]) -> str | None:
        legacy_values = json.loads(json.dumps(self.get_legacy_values(stored)))
        for key, value in self.record.items():
            if key in self.mutable_keys:
                continue
            if key in legacy_values:
                if is_flag_set(self.config, key) and value != legacy_values[key]:
                    return f"{key} {legacy_values[key]}, not {value}"
            elif stored.get(key, value) != value:
                if key == "images" and self.images and self.images.has_fingerprint(stored[key]):
                    continue
                return f"{key} {stored[key]}, not {value}"
        return None if "format" in stored else "another tool's config.json"

    def create_record(self, directory: Path) -> dict[str, Any]:
        """The contents of config.json. A stored run keeps its identity, so that the values of the
        flags that it lacks still come from `get_legacy_values`."""
        path = directory / "config.json"
        record = read_json(path) if path.exists() else dict(self.record)
        for key in self.mutable_keys & record.keys():
            value = self.record[key]
            record[key] = encode_stored_path(value, path) if isinstance(value, str) else value
        if "world_size" not in record or not (directory / "checkpoint.pt").exists():
            record["world_size"] = get_world_size()
        return record

    def read_checkpoint(self, directory: Path) -> dict[str, Any]:
        path = directory / "checkpoint.pt"
        if not path.exists():
            return {"step": 0, "seconds": 0.0, "log_bytes": 0, "state": {}}
        with wrap_read_errors(path, "a checkpoint"):  # memory-mapped: reading `step` is cheap
            checkpoint = dict(torch.load(path, "cpu", weights_only=True, mmap=True))
        message = f"{path} belongs to another run; restore the right one or choose another --out."
        check_condition(not self.find_difference(checkpoint.get("record", {})), message)
        return checkpoint

    def find_directory_conflict(self, directory: Path, reuse_weights: bool) -> str | None:
        """Why this run may not use `directory`. With `reuse_weights`, a run that has passed
        --steps is accepted if it exported its weights at that step."""
        if not (directory / "config.json").exists():
            paths = directory.glob("[!.]*")
            is_empty = all(
                (path / "log.jsonl").exists() for path in paths
            )  # but for earlier stages
            return None if is_empty else "holds other files"
        stored = read_json(directory / "config.json")
        if difference := self.find_difference(stored):
            return f"holds a run with {difference}"
        step = self.read_checkpoint(directory)["step"]
        if step > self.config.steps:
            if reuse_weights and get_weights_path(directory, self.config.steps).exists():
                return None
            return f"holds a run that is already at step {step}"
        if step == 0 and (directory / "model.safetensors").exists():
            return "holds final weights, but no checkpoint to resume from"
        world_size = stored.get("world_size", get_world_size())
        check_condition(
            step in (0, self.config.steps) or world_size == get_world_size(),
            f"{directory} was trained with {world_size} process(es), and {get_world_size()} would "
            f"change its global batch; use --nproc-per-node {world_size} or another --out.",
        )
        return None

    def select_directory(self, name: str, reuse_weights: bool) -> Path:
        """--out if it is given, otherwise the first of runs/NAME, runs/NAME-2, ... that fits."""
        if self.config.out is not None:
            return Path(self.config.out)
        pattern = re.compile(rf"{re.escape(name)}(-\d+)?")
        existing = sorted(path for path in Path("runs").glob("*") if pattern.fullmatch(path.name))
        numbered = (Path("runs", f"{name}-{number}") for number in itertools.count(2))
        conflicts = []
        for directory in itertools.chain(existing, [Path("runs", name)], numbered):
            conflict = self.find_directory_conflict(directory, reuse_weights)
            if not conflict:
                break
            conflicts.append(f"{directory} {conflict}")
        if conflicts and not (directory / "config.json").exists():
            log_message(f"{conflicts[0]}, so this is a new run.")
        return directory
