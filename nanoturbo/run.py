"""A training run's files: config.json, the log and its chart, previews, and the checkpoint.

Each script reseeds from (seed, step), and no schedule depends on --steps. So a resumed or extended
run equals an uninterrupted one, and no random state is saved.
"""

import copy
import json
import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from tqdm import tqdm

from nanoturbo.charts import render_chart
from nanoturbo.cli import raise_interrupted
from nanoturbo.configs import TrainingConfig
from nanoturbo.cuda_graph import Metrics
from nanoturbo.datasets import TrainingSet
from nanoturbo.distributed import (
    gather_objects,
    get_rank,
    get_world_size,
    is_main_process,
    reduce_max,
)
from nanoturbo.files import (
    check_writable,
    lock_file,
    remove_stale_temporaries,
    write_atomically,
    write_json,
)
from nanoturbo.images import save_image_grid
from nanoturbo.messages import check_condition, log_message, wrap_read_errors
from nanoturbo.run_directory import RunIdentity, get_weights_path, list_saved_weights

LOG_INTERVAL = 10
EARLY_PREVIEW_STEPS = (20, 50, 100)
EXPORT_BYTES = 64 << 20  # the average budget for exported weights, per checkpoint
MAX_EXPORT_INTERVAL = 10_000  # steps between exported weights, whatever their size


def read_log(directory: Path) -> list[dict[str, Any]]:
    path = directory / "log.jsonl"
    with wrap_read_errors(path, "a log"):
        lines = path.read_text().split("\n")[:-1]  # a last line without a newline is incomplete
        return [json.loads(line) for line in lines]


class Run[C: TrainingConfig]:
    """A training loop calls `log` after each step, then saves whatever `is_*_due` asks for.

    `inputs` holds hashes of what the run reads, so that a changed file makes another run, and
    `unused_flags` do not count. Use `self.config` afterwards: flags that were added after a run
    was stored have their legacy values there.
    """

    def __init__(
        self,
        config: C,
        name: str,
        inputs: Mapping[str, str] = {},
        images: TrainingSet | None = None,
        unused_flags: Iterable[str] = (),
        reuse_weights: bool = False,
    ) -> None:
        self.identity = RunIdentity(config, inputs, images, unused_flags)
        self.reuse_weights = reuse_weights
        self.directory = gather_objects(self.identity.select_directory(name, reuse_weights))[0]
        check_writable(self.directory, "--out")
        self.check_directory()
        self.record = self.identity.create_record(self.directory)
        self.config = replace(config, **self.identity.get_legacy_values(self.record))
        self.step = self.identity.read_checkpoint(self.directory)["step"]  # the last one completed
        self.metrics: dict[str, list[Tensor]] = defaultdict(list)
        self.received_signal = 0
        self.stop_signal = 0  # the same in every process
        gather_objects(None)  # the main process must not write while another still checks

    def check_directory(self) -> None:
        conflict = self.identity.find_directory_conflict(self.directory, self.reuse_weights)
        check_condition(not conflict, f"{self.directory} {conflict}; choose another --out.")

    @contextmanager
    def open(
        self, state: Mapping[str, Any], local_state: Mapping[str, nn.Module] = {}
    ) -> Iterator[None]:
        """Lock the directory, and restore the modules and optimizers in `state` from any
        checkpoint. Those in `local_state` differ between processes, and are stored for each."""
        self.state = state
        self.local_state = local_state
        with ExitStack() as stack:
            if is_main_process():
                stack.enter_context(self.lock_directory())
            self.restore_checkpoint()
            verb = "Resuming" if self.step else "Starting"
            log_message(f"{verb} {self.directory} at step {self.step} of {self.config.steps}")
            self.progress_bar = stack.enter_context(
                tqdm(
                    total=self.config.steps,
                    initial=self.step,
                    unit="step",
                    smoothing=0.02,
                    disable=not is_main_process(),
                )
            )
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(self.defer_signals())
            self.start_time = time.perf_counter()
            yield
            if signal_number := reduce_max(self.received_signal):  # also a barrier
                raise_interrupted(signal_number)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        with lock_file(self.directory / ".lock") as is_available:
            check_condition(is_available, f"Another process is training in {self.directory}.")
            self.check_directory()  # another process may have used it since __init__
            remove_stale_temporaries(self.directory)
            remove_stale_temporaries(self.directory / "weights")
            write_json(self.directory / "config.json", self.record)
            yield

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """SIGINT and SIGTERM take effect after the current step has been saved. A second SIGINT
        stops at once; a second SIGTERM does not, since a scheduler and torchrun each send one."""

        def record_signal(signal_number: int, frame: object) -> None:
            if self.received_signal and signal_number == signal.SIGINT:
                raise_interrupted(signal_number)
            self.received_signal = signal_number

        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, record_signal))
            yield

    def restore_checkpoint(self) -> None:
        checkpoint = self.identity.read_checkpoint(self.directory)
        self.step = checkpoint["step"]
        self.seconds = checkpoint["seconds"]
        self.log_bytes = checkpoint["log_bytes"]
        message = f"To resume, every machine must see the same {self.directory}."
        check_condition(len(set(gather_objects(self.step))) == 1, message)
        for name, stored in checkpoint["state"].items():
            self.state[name].load_state_dict(copy.deepcopy(stored))  # release the memory map
        local_states = checkpoint.get("local_states", [])
        self.has_local_state = len(local_states) == get_world_size()
        if self.has_local_state:
            for name, stored in local_states[get_rank()].items():
                self.local_state[name].load_state_dict(stored)
        self.append_to_log(b"")  # discard the rows after the checkpoint

    def log(self, step: int, metrics: Metrics) -> None:
        """Record that `step` is complete. Metrics are read from the device only for a log row."""
        self.step = step
        self.stop_signal = reduce_max(self.received_signal)
        for name, value in metrics.items():
            self.metrics[name].append(value.detach())
        means = {}
        if step % LOG_INTERVAL == 0 or self.is_checkpoint_due():
            means = {name: torch.stack(v).mean().item() for name, v in self.metrics.items()}
            self.metrics.clear()
        self.seconds += time.perf_counter() - self.start_time
        for name, mean in means.items():
            self.check_finite(name, math.isfinite(mean))
        for name, part in self.state.items():  # no loss has seen the last update
            if self.is_checkpoint_due() and isinstance(part, nn.Module):
                is_finite = torch.stack([p.isfinite().all() for p in part.parameters()]).all()
                self.check_finite(name, bool(is_finite))
        if means:
            row = {"step": step, "seconds": round(self.seconds, 2), **means}
            self.append_to_log(json.dumps(row).encode() + b"\n")
            self.progress_bar.set_postfix(dict(list(means.items())[:3]), refresh=False)
        self.progress_bar.update()
        self.start_time = time.perf_counter()

    def check_finite(self, name: str, is_finite: bool) -> None:
        check_condition(
            is_finite,
            f"By step {self.step}, {name} was not finite; lower the learning rates. "
            f"Any earlier checkpoint in {self.directory} is intact.",
        )

    def append_to_log(self, row: bytes) -> None:
        if is_main_process():
            with (self.directory / "log.jsonl").open("ab") as log:
                self.log_bytes = log.truncate(min(self.log_bytes, log.tell())) + log.write(row)

    def is_save_step(self) -> bool:
        return self.step % self.config.save_every == 0 or self.step == self.config.steps

    def is_preview_due(self) -> bool:
        is_due = self.is_save_step() or self.step in EARLY_PREVIEW_STEPS
        return is_due and is_main_process() and not self.stop_signal

    def is_export_due(self) -> bool:
        """Whether to write `weights_path`: at every checkpoint, unless that would fill the disk."""
        if not (self.is_save_step() and is_main_process()):
            return False
        paths = list_saved_weights(self.directory)
        budget = EXPORT_BYTES * (self.step // self.config.save_every)
        next_interval = self.step + self.config.save_every - max(paths, default=0)
        return (
            self.step == self.config.steps
            or self.step % MAX_EXPORT_INTERVAL == 0
            or next_interval > MAX_EXPORT_INTERVAL
            or sum(path.stat().st_size for path in paths.values()) <= budget
        )

    def is_checkpoint_due(self) -> bool:
        return self.is_save_step() or self.stop_signal != 0

    @property
    def weights_path(self) -> Path:
        return get_weights_path(self.directory, self.step)

    def save_preview(self, images: Iterable[Image], columns: int = 10) -> None:
        path = self.directory / f"step-{self.step:06}.png"
        save_image_grid(path, {f"step {self.step}": images}, columns)
        self.save_chart()
        self.start_time = time.perf_counter()

    def save_chart(self) -> None:
        rows = read_log(self.directory)
        names = {name: None for row in rows for name in row if name not in ("step", "seconds")}
        series = {self.directory.name: rows[:: 1 + len(rows) // 500]}
        chart = render_chart("log.jsonl", series, [("step", name) for name in names], 4)
        with write_atomically(self.directory / "log.svg") as file:
            file.write(chart)

    def save_checkpoint(self) -> None:
        """Every process must call this. It raises `Interrupted` if a signal has been deferred."""
        local_states = gather_objects(
            {
                name: {key: value.cpu() for key, value in module.state_dict().items()}
                for name, module in self.local_state.items()
            }
        )
        if is_main_process():
            checkpoint = {
                "record": self.record,
                "step": self.step,
                "seconds": self.seconds,
                "log_bytes": self.log_bytes,
                "state": {name: part.state_dict() for name, part in self.state.items()},
                "local_states": local_states,
            }
            with write_atomically(self.directory / "checkpoint.pt") as file:
                torch.save(checkpoint, file)
        if signal_number := reduce_max(self.received_signal):
            raise_interrupted(signal_number)
        self.start_time = time.perf_counter()
