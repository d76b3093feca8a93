"""A cache for a frozen network's features, which cost more to compute than a training step."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nanoturbo.configs import TeacherConfig
from nanoturbo.datasets import TrainingSet
from nanoturbo.download import get_cache_directory
from nanoturbo.files import check_writable
from nanoturbo.messages import log_message
from nanoturbo.model import DiffusionModel
from nanoturbo.teacher import Batch
from nanoturbo.weights import get_raw_bytes

type Encoder = Callable[[Tensor, Tensor], Tensor]  # (x0, labels) -> [B, patches, channels]


class DeviceTable:
    """Rows in GPU memory, for one run."""

    def __init__(self, row_count: int, example: Tensor) -> None:
        self.rows = example.new_empty(row_count, *example.shape)
        self.is_stored = np.zeros(row_count, bool)

    def find_missing(self, indices: np.ndarray) -> np.ndarray:
        return ~self.is_stored[indices]

    def write(self, indices: np.ndarray, rows: Tensor) -> None:
        self.rows[torch.from_numpy(indices).to(rows.device, non_blocking=True)] = rows
        self.is_stored[indices] = True

    def read(self, indices: np.ndarray) -> Tensor:
        return self.rows[torch.from_numpy(indices).to(self.rows.device, non_blocking=True)]


class FileTable:
    """Rows in one sparse file that later runs reuse. A nonzero byte follows each complete row."""

    def __init__(self, path: Path, example: Tensor) -> None:
        check_writable(path.parent, "--cache-gb")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path = path
        self.example = example
        self.stride = example.nbytes + 1

    def read_bytes(self, indices: np.ndarray, offset: int, length: int) -> list[bytes]:
        with self.path.open("rb", buffering=0) as file:
            chunks = []
            for index in indices.tolist():
                file.seek(index * self.stride + offset)
                chunks.append(file.read(length))
        return chunks

    def find_missing(self, indices: np.ndarray) -> np.ndarray:
        return np.array([byte != b"\1" for byte in self.read_bytes(indices, self.stride - 1, 1)])

    def write(self, indices: np.ndarray, rows: Tensor) -> None:
        with self.path.open("r+b") as file:
            for index, row in zip(indices.tolist(), rows.cpu(), strict=True):
                file.seek(index * self.stride)
                file.write(bytes(get_raw_bytes(row)) + b"\1")

    def read(self, indices: np.ndarray) -> Tensor:
        data = bytearray().join(self.read_bytes(indices, 0, self.stride - 1))
        rows = torch.frombuffer(data, dtype=torch.float16).view(-1, *self.example.shape)
        return rows.to(self.example.device, non_blocking=True)


class FeatureCache:
    """Calls `encode` once for each image, if the features of all `images` fit in --cache-gb.

    `name` must identify `encode`, its weights included.
    """

    def __init__(
        self,
        config: TeacherConfig,
        images: TrainingSet,
        model: DiffusionModel,
        encode: Encoder,
        name: str,
    ) -> None:
        self.model = model
        self.encode = encode
        self.name = name
        self.micro_batch = config.micro_batch
        self.keys_per_row = 1 if config.mirror else 2
        blank_image = torch.zeros(1, 3, images.size, images.size, device=model.device)
        example = self.compute_features(blank_image, blank_image.new_zeros(1, dtype=torch.long))[0]
        self.width = example.shape[-1]

        row_count = 2 * len(images.labels) // self.keys_per_row
        byte_count = row_count * example.nbytes
        directory = get_cache_directory() / "targets"
        precision = str(model.precision).removeprefix("torch.")
        path = directory / f"{name}-{images.fingerprint}-{row_count}x{len(example)}-{precision}.bin"
        used_bytes = sum(other.stat().st_size for other in directory.glob("*.bin") if other != path)
        free_gpu_bytes = torch.cuda.mem_get_info(model.device)[0] if example.is_cuda else 0
        self.table: DeviceTable | FileTable | None = None
        if byte_count <= min(config.cache_gb * 1e9, free_gpu_bytes / 4) and not model.recompute:
            self.table = DeviceTable(row_count, example)
        elif byte_count + used_bytes <= config.cache_gb * 1e9:
            self.table = FileTable(path, example)
        else:
            log_message(
                f"Running {name} on every step: {byte_count / 1e9:.1f} GB more in {directory} "
                f"would exceed --cache-gb ({config.cache_gb:g})."
            )

    @torch.no_grad()
    def compute_features(self, x0: Tensor, labels: Tensor) -> Tensor:
        parts = zip(x0.split(self.micro_batch), labels.split(self.micro_batch), strict=True)
        with self.model.autocast():
            features = [self.encode(*part).half() for part in parts]
        return torch.cat(features)  # a CPU's bf16 autocast rejects fp16 inputs

    def get_features(self, batch: Batch) -> Tensor:
        """[B, patches, width], in fp16."""
        if self.table is None:
            return self.compute_features(batch.x0, batch.labels)
        indices = batch.keys // self.keys_per_row
        missing = self.table.find_missing(indices).nonzero()[0]
        if len(missing):
            rows = torch.from_numpy(missing).to(self.model.device, non_blocking=True)
            features = self.compute_features(batch.x0[rows], batch.labels[rows])
            self.table.write(indices[missing], features)
        return self.table.read(indices)
