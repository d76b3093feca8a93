"""Score samples against real images: FID, sFID, IS, precision, recall and KID.

A frozen Inception network maps each image to features. Fit one Gaussian (mean μ, covariance Σ) to
the samples' features and one to the real images', and compute their Fréchet distance:

    FD = |μ₁ - μ₂|² + tr Σ₁ + tr Σ₂ - 2·tr √(Σ₁Σ₂)

FID, the Fréchet Inception distance (Heusel et al., 2017), uses the final, pooled features, which
encode content. sFID (Nash et al., 2021) uses an intermediate layer, which also encodes position.
Lower is better. The other scores explain a high FID: precision and the Inception Score (IS) fall
with sample quality, and recall with diversity. The kernel distance (KID) has no small-set bias.

    python fid.py samples/                  against the data named in samples/manifest.json
    python fid.py samples/ photos/          against other images, or stored statistics
    python fid.py --curves runs/a runs/b    every checkpoint of each run, as a table and a chart

FID is biased upward in small sets, even for real against real, so compare only scores with the same
counts and network. The protocol is ADM's (openai/guided-diffusion), plus a shuffle before IS.
"""

import hashlib
import itertools
import json
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import common
from common import MAX_SAMPLES, UserError, Weights, check_condition, define_flag, log_message

type Scores = dict[str, Any]
type Features = dict[str, Tensor]  # for each layer, [images, width]

DEFAULT_COUNT = 1000  # images per set, for a built-in data set and for --curves
MAX_PAIRWISE_COUNT = 50_000  # images per set for precision, recall and KID, which are O(n²)
BLOCK_SIZE = 1024  # feature rows processed at a time, so that no n x n matrix is allocated


@dataclass
class Config:
    samples: str | None = define_flag(
        None, "images or statistics: a path or a data set (default: samples)", positional=True
    )
    reference: str | None = define_flag(
        None, "the real images or their statistics (default: the manifest's data)", positional=True
    )
    device: str = define_flag("auto", "auto, cpu, mps, cuda or cuda:N")
    features: str | None = define_flag(
        None,
        "the network (default: inception, or inception-tv if that cannot be downloaded)",
        choices=("inception", "inception-tv", "dinov2"),
    )
    weights: str | None = define_flag(None, "a local file; for dinov2 also small, base or large")
    num_samples: int | None = define_flag(
        None, "samples to use (default: all of a path, or 1000)", minimum=2, maximum=MAX_SAMPLES
    )
    num_reference: int | None = define_flag(
        None, "real images (default: all of a given path, or max(samples, 1000))", minimum=2
    )
    size: int | None = define_flag(
        None, "resize both sets to this square", minimum=1, maximum=common.MAX_IMAGE_SIZE
    )
    batch_size: int | None = define_flag(
        None, "images per forward pass; it changes no score", minimum=1, maximum=1024
    )
    json: bool = define_flag(False, "print one JSON object")
    save_stats: str | None = define_flag(None, "save the samples' statistics in this .npz file")
    include_images: bool = define_flag(False, "with --save-stats: add images, for ADM's evaluator")
    curves: Sequence[str] = define_flag((), "run directories: sample and score each checkpoint")
    data: str | None = define_flag(None, "the real images (default: each run's)", group="curves")
    out: str = define_flag("runs/curves", "write OUT.csv and OUT.svg", group="curves")
    infer_steps: int | None = define_flag(
        None, "sampling steps", minimum=1, maximum=common.MAX_SAMPLER_STEPS, group="curves"
    )
    cfg: float | None = define_flag(None, "the guidance scale", group="curves")
    cfg_interval: Sequence[float] = define_flag(
        (), "LOW HIGH: apply guidance only where LOW < t < HIGH", maximum=1, group="curves"
    )
    given_flags: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        common.check_flags(self)
        message = "--curves generates its own samples; give it only runs, and no --save-stats."
        check_condition(not (self.curves and (self.samples or self.save_stats)), message)
        message = f"--save-stats takes one set of images; remove {self.reference}."
        check_condition(not (self.save_stats and self.reference), message)


# ---- Metrics ----------------------------------------------------------------------------------


class Gaussian(NamedTuple):
    """In float64, with the covariance stored as a root R: Σ = RᵀR."""

    mean: Tensor
    root: Tensor


def fit_gaussian(features: Tensor) -> Gaussian:
    count, width = features.shape
    blocks = features.split(BLOCK_SIZE)
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / count
    centered = ((block - mean) / math.sqrt(count - 1) for block in blocks)
    if count <= width:  # Σ is singular, and the centered rows are its smallest root
        return Gaussian(mean, torch.cat(list(centered)))
    return create_gaussian(mean, sum((x.T @ x for x in centered), mean.new_zeros(())))


def create_gaussian(mean: Tensor, covariance: Tensor) -> Gaussian:
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double())
    return Gaussian(mean.double(), (eigenvectors * eigenvalues.clamp(min=0).sqrt()).T)


def compute_frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """tr √(Σ₁Σ₂) is the sum of the singular values of R₁R₂ᵀ. The usual `sqrtm` of the product
    is complex or NaN when there are fewer images than dimensions."""
    b = Gaussian(b.mean.to(a.mean.device), b.root.to(a.root.device))
    driver = "gesvd" if a.root.is_cuda else None  # CUDA's default is an approximate Jacobi method
    trace_sqrt = torch.linalg.svdvals(a.root @ b.root.T, driver=driver).sum()
    covariance_term = a.root.square().sum() + b.root.square().sum() - 2 * trace_sqrt
    return ((a.mean - b.mean).square().sum() + covariance_term).clamp(min=0).item()


def compute_inception_score(logits: Tensor, chunk_size: int = 5000) -> float:
    """exp(mean KL(p(class | image) ‖ p(class))): high if each sample is classified confidently,
    and together they cover many classes (Salimans et al., 2016)."""
    # Without the shuffle, samples sorted by class give chunks with few classes each. The chunks
    # are equal, because a short last one would score near 1 and lower the mean.
    scores = []
    for rows in np.array_split(permute_indices(len(logits)), max(1, len(logits) // chunk_size)):
        p = logits[rows].double().softmax(1)
        scores.append((torch.xlogy(p, p) - torch.xlogy(p, p.mean(0))).sum(1).mean().exp())
    return torch.stack(scores).mean().item()


def compute_precision_and_recall(fake: Tensor, real: Tensor, k: int = 3) -> tuple[float, float]:
    """Each image's radius is the distance to its k-th nearest neighbor in its own set. Precision
    is the fraction of samples within the radius of some real image, and recall is the reverse
    (Kynkäänniemi et al., 2019)."""
    fake = fake - real.mean(0)  # centering reduces the rounding error
    real = real - real.mean(0)

    def compute_squared_distances(a: Tensor, b: Tensor) -> Iterator[Tensor]:
        squared_norms = b.square().sum(1)
        for x in a.split(BLOCK_SIZE):
            yield torch.addmm(squared_norms, x, b.T, alpha=-2) + x.square().sum(1, keepdim=True)

    def compute_knn_radii(x: Tensor) -> Tensor:
        nearest = (d.topk(k + 1, largest=False).values for d in compute_squared_distances(x, x))
        radii = torch.cat([d[:, k] for d in nearest])  # column 0 is the image itself
        return radii + 1e-5 * x.square().sum(1) + 1e-8  # so that rounding excludes no duplicate

    real_radii = compute_knn_radii(real)
    fake_radii = compute_knn_radii(fake).split(BLOCK_SIZE)
    is_precise = []
    is_recalled = real.new_zeros(len(real), dtype=torch.bool)
    for distances, radii in zip(compute_squared_distances(fake, real), fake_radii, strict=True):
        is_precise.append((distances <= real_radii).any(1))
        is_recalled |= (distances <= radii[:, None]).any(0)
    precision = int(torch.cat(is_precise).count_nonzero()) / len(fake)
    return precision, int(is_recalled.count_nonzero()) / len(real)


def compute_kernel_distance(a: Tensor, b: Tensor) -> float:
    """KID (Bińkowski et al., 2018): k(a, a) + k(b, b) - 2·k(a, b), where k is the mean of
    (x·y / width + 1)³ over pairs of distinct images. It is unbiased, so it can be negative."""

    def average_kernel(x: Tensor, y: Tensor, skip_diagonal: bool = False) -> float:
        row_sums = []
        for start in range(0, len(x), BLOCK_SIZE):
            kernel = (x[start : start + BLOCK_SIZE] @ y.T).div_(x.shape[1]).add_(1).pow_(3)
            if skip_diagonal:  # pairing an image with itself would bias the mean
                kernel.diagonal(start).zero_()
            row_sums.append(kernel.sum(1))
        column_count = len(y) - 1 if skip_diagonal else len(y)
        return torch.cat(row_sums).cpu().double().mean().item() / column_count

    within = sum(average_kernel(x, x, skip_diagonal=True) for x in (a, b))
    return within - 2 * average_kernel(a, b)


def permute_indices(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # NumPy guarantees this stream is stable


class FeatureStatistics(NamedTuple):
    """All that the metrics need from one set of images."""

    gaussians: list[Gaussian]  # of the pooled features, then of the spatial ones
    pooled: Tensor | None  # other tools' statistics files have none


def compute_statistics(features: Features) -> FeatureStatistics:
    gaussians = [fit_gaussian(features[layer]) for layer in sorted(features)]
    return FeatureStatistics(gaussians, features["pooled"])


def compute_scores(
    extractor: FeatureExtractor, fake: FeatureStatistics, real: FeatureStatistics
) -> Scores:
    scores: Scores = {}
    for name, a, b in zip(extractor.distance_names, fake.gaussians, real.gaussians, strict=False):
        scores[name] = compute_frechet_distance(a, b)
    if fake.pooled is not None and isinstance(extractor, Inception):
        logits = fake.pooled @ extractor.classifier.to(fake.pooled).T  # no bias, as in ADM
        scores[f"is{extractor.suffix}"] = compute_inception_score(logits)
    if fake.pooled is not None and real.pooled is not None:
        x, y = (
            pooled[permute_indices(len(pooled))[:MAX_PAIRWISE_COUNT]].to(extractor.device)
            for pooled in (fake.pooled, real.pooled)
        )
        if min(len(x), len(y)) > 3:  # each image needs three neighbors
            scores["precision"], scores["recall"] = compute_precision_and_recall(x, y)
        scores["kid"] = compute_kernel_distance(x, y)
    scores |= extractor.describe()
    for name, statistics in (("n_samples", fake), ("n_reference", real)):
        scores[name] = None if statistics.pooled is None else len(statistics.pooled)
    return scores


# ---- Networks ---------------------------------------------------------------------------------

STANDARD_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)
STANDARD_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
TORCHVISION_SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
MAX_BATCH_BYTES = 1 << 27  # of pixels, so that large photos form smaller batches


class FeatureExtractor:
    """A frozen network that maps images to the features of one or two layers."""

    name: str
    suffix: str  # of its scores and stored statistics; empty only for the standard Inception
    distance_names: tuple[str, ...]  # of each layer's Fréchet distance
    widths: dict[str, int]  # of each layer
    provenance = "published"  # or "unverified", if the weights file has no known checksum

    def __init__(self, weights: Weights, device: torch.device, batch_size: int | None) -> None:
        self.device = device
        self.weights_hash = common.hash_weights(weights)
        default_batch_size = 8 if device.type == "cpu" else 64
        if device.type == "cuda":  # 64 MiB of memory per image
            default_batch_size = min(256, torch.cuda.mem_get_info(device)[1] >> 26)
        self.batch_size = batch_size or default_batch_size

    def describe(self) -> Scores:
        return {"features": self.name, "weights": self.provenance}

    def select_feature_device(self, count: int) -> torch.device:
        """Where `count` rows are stored and reduced in float64, which MPS does not support."""
        use_gpu = self.device.type == "cuda" and count <= 100_000  # 1.6 GB of Inception features
        return self.device if use_gpu else torch.device("cpu")

    def __call__(self, images: Sequence[Tensor]) -> Features:
        raise NotImplementedError

    @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # TF32 makes FID vary by batch size
    def extract_features(self, images: Iterable[Tensor], count: int, title: str) -> Features:
        """`images` yields `count` uint8 tensors, [3, H, W], of any sizes."""
        core_count = torch.get_num_threads()
        thread_count = min(core_count, 16) if self.device.type == "cpu" else 1

        def extract_batch(batch: Sequence[Tensor]) -> Features:
            # One batch per core stays in that core's cache, and no core waits for another.
            torch.set_num_threads(core_count // thread_count)
            return self(batch)

        device = self.select_feature_device(count)
        features = {key: torch.empty(count, w, device=device) for key, w in self.widths.items()}
        batches = batch_images(common.show_progress(images, title, count), self.batch_size)
        start = 0
        try:
            for output in common.map_in_threads(extract_batch, batches, thread_count):
                for layer, rows in output.items():
                    features[layer][start : start + len(rows)] = rows
                start += len(output["pooled"])
        finally:
            torch.set_num_threads(core_count)
        check_condition(start == count, f"Expected {count} images for {title}, but got {start}.")
        is_finite = all(rows.sum().isfinite() for rows in features.values())
        check_condition(is_finite, f"These {self.name} weights give NaN or infinite features.")
        return features

    def upload_images(self, images: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(images)).to(self.device, non_blocking=self.device.type == "cuda")


def batch_images(images: Iterable[Tensor], batch_size: int) -> Iterator[list[Tensor]]:
    batch = []
    byte_count = 0
    for image in images:
        batch.append(image)
        byte_count += image.nbytes
        if len(batch) == batch_size or byte_count >= MAX_BATCH_BYTES:
            yield batch
            batch = []
            byte_count = 0
    if batch:
        yield batch


def resize_tf1(images: Tensor, size: int = 299) -> Tensor:
    """TensorFlow 1's bilinear resize. It has no half-pixel offset, so no torch mode matches."""
    for _ in range(2):  # the rows, then the columns
        images = images.contiguous()
        length = images.shape[-2]
        position = torch.arange(size, device=images.device) * (length / size)
        low = position.long()
        high = (low + 1).clamp(max=length - 1)
        low_rows, high_rows = (images.index_select(-2, index).float() for index in (low, high))
        images = torch.lerp(low_rows, high_rows, position.frac()[:, None]).mT
    return images


def resize_bicubic(image: Tensor, size: int) -> Tensor:
    pil_image = Image.fromarray(image.permute(1, 2, 0).numpy())
    return common.convert_to_tensor(pil_image.resize((size, size), Image.Resampling.BICUBIC))


class Inception(FeatureExtractor):
    """Inception v3 over a state dict: the standard 2015 graph, or torchvision's variant of it."""

    widths = {"pooled": 2048, "spatial": 17 * 17 * 7}

    def __init__(self, weights: Weights, device: torch.device, batch_size: int | None) -> None:
        super().__init__(weights, device, batch_size)
        self.classifier = weights["fc.weight"]
        self.is_standard = len(self.classifier) == 1008  # the 2015 network has 8 unused classes
        self.name = "inception" if self.is_standard else "inception-tv"
        self.suffix = "" if self.is_standard else "_tv"
        self.distance_names = (f"fid{self.suffix}", f"sfid{self.suffix}")
        self.layout = torch.channels_last if device.type == "cpu" else torch.contiguous_format
        self.layers = {}
        for name in (key.removesuffix(".conv.weight") for key in weights if ".conv." in key):
            # Frozen batch norm is a scale and a shift: fold both into the convolution.
            gamma, beta = common.get_layer(weights, f"{name}.bn")
            scale = gamma / (weights[f"{name}.bn.running_var"] + 1e-3).sqrt()
            bias = beta - scale * weights[f"{name}.bn.running_mean"]
            kernel = weights[f"{name}.conv.weight"] * scale[:, None, None, None]
            self.layers[name] = kernel.to(device, memory_format=self.layout), bias.to(device)

    def __call__(self, images: Sequence[Tensor]) -> Features:
        groups = itertools.groupby(images, key=lambda image: image.shape)
        x = torch.cat([resize_tf1(self.upload_images(group)) for _, group in groups])
        x = x.contiguous(memory_format=self.layout) / (128 if self.is_standard else 127.5) - 1
        x = self.run_layer("Conv2d_1a_3x3", x, stride=2, pad=False)
        x = self.run_layer("Conv2d_2a_3x3", x, pad=False)
        x = F.max_pool2d(self.run_layer("Conv2d_2b_3x3", x), 3, 2)
        x = self.run_layer("Conv2d_3b_1x1", x)
        x = F.max_pool2d(self.run_layer("Conv2d_4a_3x3", x, pad=False), 3, 2)
        for block in ("5b", "5c", "5d"):  # 35 x 35
            x = self.run_mixed_block(block, x, "5x5", "3x3dbl")
        x = self.run_reduction_block("6a", x, "3x3", "3x3dbl")
        for block in ("6b", "6c", "6d"):  # 17 x 17
            x = self.run_mixed_block(block, x, "7x7", "7x7dbl")
        spatial = x[:, :7].permute(0, 2, 3, 1).flatten(1)  # sFID: 7 channels, ordered (H, W, C)
        x = self.run_mixed_block("6e", x, "7x7", "7x7dbl")
        x = self.run_reduction_block("7a", x, "3x3", "7x7x3")
        for block in ("7b", "7c"):  # 8 x 8
            x = self.run_mixed_block(block, x, "3x3", "3x3dbl")
        return {"pooled": x.mean((2, 3)), "spatial": spatial}

    def run_layer(self, name: str, x: Tensor, stride: int = 1, pad: bool = True) -> Tensor:
        kernel, bias = self.layers[name]
        padding = [side // 2 if pad else 0 for side in kernel.shape[2:]]
        return F.conv2d(x, kernel, bias, stride, padding).relu_()

    def run_branch(self, block: str, branch: str, x: Tensor, stride: int = 1) -> list[Tensor]:
        """Layers `branch_1`, `branch_2`, ... in sequence; a final pair `_2a`, `_2b` in parallel."""
        prefix = f"Mixed_{block}.branch{branch}"
        names = sorted(name for name in self.layers if f"{name}_".startswith(f"{prefix}_"))
        output_count = 2 if names[-1].endswith("b") else 1
        for name in names[:-output_count]:
            x = self.run_layer(name, x)
        return [self.run_layer(name, x, stride, pad=stride == 1) for name in names[-output_count:]]

    def run_mixed_block(self, block: str, x: Tensor, *branches: str) -> Tensor:
        outputs = [*self.run_branch(block, branch, x) for branch in ("1x1", *branches)]
        name = f"Mixed_{block}.branch_pool"
        if self.is_standard and block == "7c":  # a bug in the 2015 graph, and now part of FID
            return torch.cat([*outputs, self.run_layer(name, F.max_pool2d(x, 3, 1, 1))], 1)
        # Average pooling commutes with a 1x1 convolution, which leaves fewer channels to pool.
        kernel, bias = self.layers[name]
        x = F.avg_pool2d(F.conv2d(x, kernel), 3, 1, 1, count_include_pad=not self.is_standard)
        return torch.cat([*outputs, x.add_(bias[:, None, None]).relu_()], 1)

    def run_reduction_block(self, block: str, x: Tensor, *branches: str) -> Tensor:
        outputs = [*self.run_branch(block, branch, x, stride=2) for branch in branches]
        return torch.cat([*outputs, F.max_pool2d(x, 3, 2)], 1)


class Dinov2(FeatureExtractor):
    """The class token of the whole image at 224 pixels (Stein et al., 2023)."""

    suffix = "_dinov2"
    distance_names = ("fd_dinov2",)

    def __init__(self, weights: Weights, device: torch.device, batch_size: int | None) -> None:
        super().__init__(weights, device, batch_size)
        self.weights = weights
        width = len(weights["layernorm.weight"])
        variant = {384: "small", 768: "base", 1024: "large"}.get(width, width)
        self.name = f"dinov2-{variant}"
        self.widths = {"pooled": width}

    def __call__(self, images: Sequence[Tensor]) -> Features:
        resize = partial(resize_bicubic, size=224)
        x = self.upload_images(common.map_in_threads(resize, images, torch.get_num_threads()))
        return {"pooled": common.run_dinov2(self.weights, x / 127.5 - 1, grid=16)[:, 0]}


def load_feature_extractor(config: Config) -> FeatureExtractor:
    device = common.select_device(config.device)
    if config.features == "dinov2":
        name = config.weights or "small"
        dinov2 = Dinov2(common.load_dinov2(name, device), device, config.batch_size)
        dinov2.provenance = "published" if name in common.DINOV2_SHA256 else "unverified"
        return dinov2
    path = Path(config.weights) if config.weights else download_inception(config.features)
    weights, _ = common.read_weights(path, STANDARD_SHA256)
    weights = {k: v.float() for k, v in weights.items() if v.ndim and not k.startswith("AuxLogits")}
    # Each of the 94 layers has a kernel and 4 batch norm vectors; the classifier has 2 tensors.
    check_condition(len(weights) == 94 * 5 + 2, f"{path} does not hold Inception v3's tensors.")
    with common.wrap_read_errors(path, "Inception v3"):
        inception = Inception(weights, device, config.batch_size)
    message = f"{path} holds {inception.name}, not --features {config.features}."
    check_condition(config.features in (None, inception.name), message)
    if config.weights and hash_file(path) not in (STANDARD_SHA256, TORCHVISION_SHA256):
        log_message(f"{path} is not the published file, so its scores may not be comparable.")
        inception.provenance = "unverified"
    return inception


def download_inception(features: str | None) -> Path:
    if features != "inception-tv":
        try:
            return common.download_file(STANDARD_URL, Path(STANDARD_URL).name, STANDARD_SHA256)
        except UserError as error:
            if features == "inception":
                raise
            log_message(f"{error}\nUsing torchvision's Inception: its FID is named fid_tv.")
    url = common.get_hub_url("timm/inception_v3.tv_in1k", "model.safetensors")
    return common.download_file(url, "inception_v3.tv_in1k.safetensors", TORCHVISION_SHA256)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# ---- Inputs -----------------------------------------------------------------------------------

type Source = ImageSource | StoredStatistics


class ImageSource:
    """`count` images of `data`, cropped and resized to `size` if that is given.

    Samples come from the end of one fixed permutation and the reference from its start, so a
    data set against itself, at up to half its size, gives the lowest score for that count.
    """

    is_size_known = True

    def __init__(
        self, data: common.Dataset, count: int | None, size: int | None, from_end: bool
    ) -> None:
        order = permute_indices(len(data.labels))
        self.indices = sorted((order[::-1] if from_end else order)[:count].tolist())
        self.count = len(self.indices)
        check_condition(self.count >= 2, f"A score needs two images, but {data.name} has one.")
        self.name = data.name
        self.read_images = partial(data.stream, size=size)
        self.side_lengths: set[int] = set()
        # This first pass also reports an unreadable image before feature extraction.
        self.pixels_hash = common.hash_tensors(self.scan_images())
        self.size = min(self.side_lengths) if len(self.side_lengths) == 1 else None
        self.original_size = data.size

    def scan_images(self) -> Iterator[Tensor]:
        for image in common.show_progress(self.read_images(self.indices), "Reading", self.count):
            self.side_lengths.update(image.shape[1:])
            yield image

    def load_features(self, extractor: FeatureExtractor, cache: bool) -> Features:
        name = f"{extractor.weights_hash}-{self.pixels_hash}.safetensors"
        path = common.get_cache_directory() / "features" / name
        if path.exists():
            device = extractor.select_feature_device(self.count)
            return {layer: rows.to(device) for layer, rows in common.read_weights(path)[0].items()}
        images = self.read_images(self.indices)
        features = extractor.extract_features(images, self.count, Path(self.name).name)
        if cache:
            with suppress(OSError, UserError):  # the cache may be read-only or full
                common.write_weights(path, features, {})
        return features

    def load_statistics(self, extractor: FeatureExtractor, cache: bool) -> FeatureStatistics:
        return compute_statistics(self.load_features(extractor, cache))


def open_source(
    name: str, flag: str, count: int | None, size: int | None, from_end: bool
) -> Source:
    """Images, stored statistics, or both in one file, as in ADM's reference files."""
    path = Path(name)
    is_file = name not in common.BUILT_IN_DATA and path.is_file()
    arrays = common.open_arrays(path) if is_file and zipfile.is_zipfile(path) else {}
    has_statistics = "mu" in arrays or "nanoturbo" in arrays
    if has_statistics and "images" not in arrays and "arr_0" not in arrays:
        return StoredStatistics(name, arrays, None)
    images = ImageSource(common.open_data(name, flag), count, size, from_end)
    return StoredStatistics(name, arrays, images) if has_statistics else images


def open_samples(config: Config, size: int | None) -> Source:
    name = config.samples or "samples"
    count = config.num_samples or (DEFAULT_COUNT if name in common.BUILT_IN_DATA else None)
    return open_source(name, "the first argument", count, size, from_end=True)


def open_reference(config: Config, model_data: str, size: int | None, sample_count: int) -> Source:
    """The real images on the command line or, by default, `model_data`: the training data."""
    given = config.data if config.curves else config.reference
    use_all = given and given not in common.BUILT_IN_DATA
    count = config.num_reference or (None if use_all else max(DEFAULT_COUNT, sample_count))
    flag = "--data" if config.curves else "the second argument"
    return open_source(given or model_data, flag, count, size, from_end=False)


def score_samples(config: Config) -> Scores:
    manifest = common.read_manifest(Path(config.samples or "samples"))
    reference_manifest = common.read_manifest(Path(config.reference)) if config.reference else {}
    size = config.size or (manifest or reference_manifest).get("size")
    samples = open_samples(config, size)
    message = f"No manifest in {samples.name} names real images; give them as the second argument."
    check_condition(config.reference or manifest.get("data"), message)
    reference = open_reference(config, manifest.get("data", ""), size, samples.count)

    extractor = load_feature_extractor(config)
    samples = select_source(samples, extractor, config, "num_samples")
    reference = select_source(reference, extractor, config, "num_reference")
    for source, other in ((samples, reference), (reference, samples)):
        if isinstance(source, StoredStatistics) and (size or other.is_size_known):
            source.check_size(size or other.size)
    if samples.is_size_known and reference.is_size_known and samples.size != reference.size:
        sizes = f"{format_size(samples.size)} and the real images {format_size(reference.size)}"
        log_message(f"The samples are {sizes}; --size would crop and resize both alike.")
    fake = None
    if isinstance(samples, StoredStatistics):  # report an invalid file before feature extraction
        fake = samples.load_statistics(extractor, cache=False)
    real = reference.load_statistics(extractor, cache=True)
    return compute_scores(extractor, fake or samples.load_statistics(extractor, cache=False), real)


def format_size(size: int | None) -> str:
    return f"{size}x{size}" if size else "mixed or non-square"


# ---- Stored statistics ------------------------------------------------------------------------


def list_statistics_keys(extractor: FeatureExtractor) -> list[tuple[str, str]]:
    """For the standard Inception, ADM's and pytorch-fid's keys. Other networks have a suffix, so
    that those tools reject their statistics."""
    suffixes = [extractor.suffix, f"_s{extractor.suffix}"]
    return [(f"mu{suffix}", f"sigma{suffix}") for suffix in suffixes]


class StoredStatistics:
    """An .npz file from --save-stats, ADM or pytorch-fid. Only the first has `metadata`."""

    def __init__(
        self, name: str, arrays: dict[str, common.StoredArray], images: ImageSource | None
    ) -> None:
        self.name = name
        self.arrays = arrays
        self.images = images
        self.metadata = {"size": images.original_size} if images else {}
        with common.wrap_read_errors(name, "statistics"):
            if "nanoturbo" in arrays:
                self.metadata = dict(json.loads(arrays["nanoturbo"].array.item()))
            counts = [array.shape[0] for key, array in arrays.items() if key.startswith("pooled")]
        is_supported = self.metadata.get("format", 0) <= common.FORMAT
        check_condition(is_supported, f"{name} needs a newer nanoturbo.")
        check_condition("sigma" in arrays or "mu" not in arrays, f"{name} has mu but no sigma.")
        self.count = max([*counts, images.count if images else 0])
        self.size = self.metadata.get("size")
        self.is_size_known = "size" in self.metadata

    def check_size(self, expected: int | None) -> None:
        """`expected` is the other set's size, or None if it is mixed or non-square."""
        if not self.is_size_known:
            return
        check_condition(
            self.size == expected,
            f"{self.name} holds statistics of {format_size(self.size)} images, not "
            f"{format_size(expected)}; use --size {expected or self.size} for both sets, "
            "also with --save-stats.",
        )

    def read_tensor(self, key: str, *shape: int) -> Tensor:
        stored = self.arrays[key]
        message = f"{self.name} holds statistics of another layer: {key} is {list(stored.shape)}."
        check_condition(stored.shape == shape, message)
        with common.wrap_read_errors(self.name, "statistics"):
            check_condition(np.isfinite(stored.array).all(), f"{self.name}: {key} is not finite.")
            return torch.from_numpy(stored.array)

    def load_statistics(self, extractor: FeatureExtractor, cache: bool) -> FeatureStatistics:
        device = extractor.select_feature_device(self.count)
        gaussians = []
        keys = list_statistics_keys(extractor)
        for (mu, sigma), width in zip(keys, extractor.widths.values(), strict=False):
            if mu in self.arrays and sigma in self.arrays:
                mean = self.read_tensor(mu, width).to(device)
                covariance = self.read_tensor(sigma, width, width).to(device)
                gaussians.append(create_gaussian(mean, covariance))
        pooled = None
        if (key := f"pooled{extractor.suffix}") in self.arrays:
            shape = (self.arrays[key].shape[0], extractor.widths["pooled"])
            pooled = self.read_tensor(key, *shape).to(device, torch.float32)
        elif self.images:
            log_message(f"FID and sFID use the statistics in {self.name}; the rest use its images.")
            pooled = self.images.load_features(extractor, cache)["pooled"]
        return FeatureStatistics(gaussians, pooled)


def select_source(
    source: Source, extractor: FeatureExtractor, config: Config, count_flag: str
) -> Source:
    """`source`, or only its images if it holds statistics of another network than `extractor`."""
    if isinstance(source, ImageSource):
        return source
    has_keys = source.arrays.keys() >= set(list_statistics_keys(extractor)[0])
    weights_hash = source.metadata.get("fingerprint", extractor.weights_hash)
    if not has_keys or weights_hash != extractor.weights_hash:
        name = source.metadata.get("features", "inception")
        origin = "other weights" if name == extractor.name else f"{name}, not of {extractor.name}"
        problem = f"{source.name} holds statistics of {origin}"
        if not source.images:
            raise UserError(f"{problem}; select their network with --features and --weights.")
        log_message(f"{problem}; using only its images.")
        return source.images
    if not source.images or "nanoturbo" in source.arrays:
        common.reject_flags(config, {count_flag: f"with the statistics in {source.name}"})
    if source.size is None:
        log_message(f"{source.name} records no image size, so the sizes may differ.")
    return source


def save_statistics(config: Config, path: Path) -> None:
    check_condition(path.suffix == ".npz", f"--save-stats ({path}) must end in .npz.")
    check_condition(not path.exists(), f"{path} exists; delete it or choose another --save-stats.")
    common.check_writable(path.parent, "--save-stats")
    source = open_samples(config, config.size)
    images = source.images if isinstance(source, StoredStatistics) else source
    if images is None:
        raise UserError(f"--save-stats needs images, but {source.name} holds only statistics.")
    extractor = load_feature_extractor(config)
    gaussians, pooled = images.load_statistics(extractor, cache=False)
    metadata = {"format": common.FORMAT, "fingerprint": extractor.weights_hash, "size": images.size}
    tensors: dict[str, Any] = {f"pooled{extractor.suffix}": pooled}
    for (mu, sigma), (mean, root) in zip(list_statistics_keys(extractor), gaussians, strict=False):
        tensors |= {mu: mean, sigma: root.T @ root}
    arrays = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
    arrays["nanoturbo"] = json.dumps(metadata | extractor.describe())
    with common.write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
        if config.include_images:
            write_adm_images(archive, images)
    log_message(f"Wrote {path}: {extractor.name} statistics of {images.count} images.")


def write_adm_images(archive: zipfile.ZipFile, images: ImageSource) -> None:
    """ADM's evaluator requires `arr_0`, from which it computes precision and recall."""
    indices = sorted(images.indices[index] for index in permute_indices(images.count)[:10_000])
    size = min(299, max(images.side_lengths))
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(indices), size, size, 3)}
    with archive.open("arr_0.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for image in images.read_images(indices):
            member.write(resize_bicubic(image, size).permute(1, 2, 0).numpy().tobytes())


# ---- Curves -----------------------------------------------------------------------------------

OUTPUT_SIGNATURES = {  # how the files of an earlier --curves start
    "csv": rb"run,step,seconds,[\w,]*,features,weights,n_samples,n_reference,reference\b",
    "svg": rb'<svg [^>]*><rect [^>]*><text x="10" y="18">[\w-]+, \d+ samples</text>',
}


def check_curves_output(out: str) -> None:
    for extension, signature in OUTPUT_SIGNATURES.items():
        path = Path(f"{out}.{extension}")
        common.check_writable(path.parent, "--out")
        if path.exists():
            start = np.fromfile(path, np.uint8, 1024).tobytes() if path.is_file() else b""
            message = f"--curves did not write {path}; move it or choose another --out."
            check_condition(re.match(signature, start), message)


def select_sampler(config: Config, model: common.DiffusionModel) -> common.Sampler:
    changes = {"steps": config.infer_steps, "cfg": config.cfg, "interval": config.cfg_interval}
    return common.configure_sampler(model.card.sampler, model.schedule, **changes)


def inspect_run(config: Config, directory: Path) -> tuple[str, int]:
    """Check that the run can be scored. Return the name and the size of its real images."""
    paths = list(common.list_saved_weights(directory).values())
    check_condition(paths, f"--curves: {directory} is not a run with a saved checkpoint.")
    model = common.load_image_model(paths[-1], "--curves")
    if model.schedule:
        common.reject_flags(config, {"cfg": f"on {directory}, which is an unconditional UNet"})
    if select_sampler(config, model).cfg == 1:
        common.reject_flags(config, {"cfg_interval": f"on {directory} without --cfg"})
    data = config.data or model.card.data
    check_condition(data, f"{directory} names no real images; give them with --data.")
    return data, config.size or model.card.size


def score_runs(config: Config) -> list[Scores]:
    """A row for each saved checkpoint of each run. Every input is checked first."""
    count = config.num_samples or DEFAULT_COUNT
    runs = {Path(name): inspect_run(config, Path(name)) for name in config.curves}
    logs = {directory: common.read_log(directory) for directory in runs}
    sources = {key: open_reference(config, *key, count) for key in dict.fromkeys(runs.values())}
    extractor = load_feature_extractor(config)
    for (data, size), source in sources.items():
        sources[data, size] = source = select_source(source, extractor, config, "num_reference")
        if isinstance(source, StoredStatistics):
            source.check_size(size)
    references = {key: s.load_statistics(extractor, cache=True) for key, s in sources.items()}

    rows = []
    for directory, (data, size) in runs.items():
        seconds = {row["step"]: row["seconds"] for row in logs[directory]}
        for step, path in common.list_saved_weights(directory).items():
            row = {"run": format_path(directory), "step": step, "seconds": seconds.get(step)}
            scores = score_checkpoint(config, extractor, path, references[data, size])
            rows.append(row | scores | extractor.describe() | {"reference": format_path(data)})
    return rows


def format_path(path: Path | str) -> str | None:
    """Relative to the working directory, because the table may be shared."""
    return common.encode_stored_path(str(path), Path("curves.csv"))


def score_checkpoint(
    config: Config, extractor: FeatureExtractor, path: Path, real: FeatureStatistics
) -> Scores:
    """The scores are cached under a hash of all their inputs. A hit does not load the model."""
    count = config.num_samples or DEFAULT_COUNT
    real_hash = common.hash_tensors(tensor for gaussian in real.gaussians for tensor in gaussian)
    pooled_hash = common.hash_tensors([] if real.pooled is None else [real.pooled])
    key = [extractor.weights_hash, hash_file(path), real_hash, pooled_hash, count, config.size]
    key += [config.infer_steps, config.cfg, config.cfg_interval]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    cache_path = common.get_cache_directory() / "scores" / f"{name}.json"
    if cache_path.exists():
        return common.read_json(cache_path)
    model = common.load_image_model(path, "--curves")
    model = common.prepare_model(model, common.TrainingConfig(device=config.device))
    samples = common.generate_images(model, select_sampler(config, model), range(count), seed=0)
    images = (common.convert_to_tensor(image, config.size) for image in samples)
    fake = compute_statistics(extractor.extract_features(images, count, str(path)))
    scores = compute_scores(extractor, fake, real)
    with suppress(OSError, UserError):  # the cache may be read-only or full
        common.write_json(cache_path, scores)
    return scores


def write_curves(out: str, rows: list[Scores]) -> None:
    """The chart plots each score against steps and, below that, against training time."""
    series = {name: list(group) for name, group in itertools.groupby(rows, lambda row: row["run"])}
    names = [name for name in rows[0] if name.startswith(("fid", "sfid", "fd_", "is", "recall"))]
    panels = list(itertools.product(["step", "seconds"], names))
    title = "{features}, {n_samples} samples".format(**rows[0])
    with common.write_atomically(Path(f"{out}.csv")) as file:
        file.write(common.render_csv(rows).encode(errors="replace"))
    with common.write_atomically(Path(f"{out}.svg")) as file:
        file.write(common.render_chart(title, series, panels, len(names)))
    log_message(f"Wrote {out}.csv and {out}.svg")


# ---- The command ------------------------------------------------------------------------------


def reject_unused_flags(config: Config) -> None:
    reasons: dict[str, str] = {}
    if not config.curves:
        reasons |= dict.fromkeys(common.get_flag_names(config, "curves"), "without --curves")
    if config.save_stats:
        reasons |= dict.fromkeys(["num_reference", "json"], "with --save-stats")
    else:
        reasons["include_images"] = "without --save-stats"
    common.reject_flags(config, reasons)


def execute_command(config: Config) -> None:
    reject_unused_flags(config)
    if config.save_stats:
        save_statistics(config, Path(config.save_stats))
    elif config.curves:
        check_curves_output(config.out)
        rows = score_runs(config)
        write_curves(config.out, rows)
        print(json.dumps({"points": rows}) if config.json else common.render_csv(rows).rstrip())
    elif config.json:
        print(json.dumps(score_samples(config)))
    else:
        for name, value in score_samples(config).items():
            text = f"{value:.{5 if name == 'kid' else 3}f}" if isinstance(value, float) else value
            print(f"{name:12}{'not stored' if value is None else text}")


def main() -> None:
    common.run_command(Config, execute_command, __doc__)


if __name__ == "__main__":
    main()
