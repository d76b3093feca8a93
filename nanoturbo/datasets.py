"""Opening images and their labels from any source, and drawing training batches from them."""

import gzip
import hashlib
import itertools
import math
import os
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanoturbo.arrays import StoredArray, open_arrays
from nanoturbo.directories import (
    Parts,
    abbreviate_names,
    assign_classes,
    get_file_size,
    list_files,
    open_zip,
)
from nanoturbo.distributed import get_rank
from nanoturbo.download import download_file
from nanoturbo.images import (
    IMAGE_EXTENSIONS,
    MAX_IMAGE_SIZE,
    VIDEO_EXTENSIONS,
    FilePath,
    convert_to_rgb,
    convert_to_tensor,
    read_image,
)
from nanoturbo.labels import (
    LABEL_EXTENSIONS,
    Labels,
    create_labels,
    find_array_labels,
    find_file_labels,
)
from nanoturbo.messages import (
    UserError,
    check_condition,
    log_message,
    show_progress,
    wrap_read_errors,
)
from nanoturbo.shapes import SHAPE_NAMES, render_shapes
from nanoturbo.threads import map_in_threads
from nanoturbo.weights import hash_tensors

BUILT_IN_DATA = ("shapes", "fashion-mnist", "fashion")
BUILT_IN_CLASS_NAMES = {
    "shapes": SHAPE_NAMES,
    "fashion-mnist": [
        *("t-shirt", "trouser", "pullover", "dress", "coat"),
        *("sandal", "shirt", "sneaker", "bag", "ankle-boot"),
    ],
}
MAX_DATA_BYTES = 8 << 30  # of the pixels of an array, which is held in memory for random access
MAX_PRELOADED_FILES = 100_000  # a directory or archive above either limit is streamed
MAX_PRELOADED_BYTES = 1 << 30
FASHION_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FASHION_DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
FASHION_SHA256 = {  # of the decompressed files, because Debian recompresses them
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}


def check_size(size: int | None) -> None:
    message = f"--size ({size}) must be from 1 to {MAX_IMAGE_SIZE}."
    check_condition(size is None or 1 <= size <= MAX_IMAGE_SIZE, message)


@dataclass(frozen=True)
class Dataset:
    name: str  # a built-in name or an absolute path
    labels: np.ndarray  # indices into `class_names`
    class_names: list[str]
    label_error: str | None  # why `labels` cannot be trained on; scoring does not need them
    read_image: Callable[[int, int | None], Image.Image]  # (index, size) -> RGB, at least that size
    size: int = 32  # the default for --size
    root: FilePath = Path()
    files: Sequence[str] = ()  # relative to `root`; empty for an array
    split: str | None = None

    def read_pixels(self, index: int, size: int | None = None) -> Tensor:
        """uint8 [3, H, W]; with `size`, the central square at that size."""
        check_size(size)
        return convert_to_tensor(self.read_image(index, size), size)

    def stream(self, indices: Iterable[int], size: int | None = None) -> Iterator[Tensor]:
        # An array is read sequentially, and small files decode too quickly to gain from threads.
        use_threads = self.files and get_file_size(self.root / self.files[0]) > 5000
        thread_count = torch.get_num_threads() if use_threads else 1
        return map_in_threads(partial(self.read_pixels, size=size), indices, thread_count)

    def read_all(self, size: int) -> Tensor:
        check_size(size)
        count = len(self.labels)
        check_condition(
            count * 3 * size**2 <= MAX_DATA_BYTES,
            f"{count:,} images at --size {size} exceed the limit of {MAX_DATA_BYTES >> 30} GiB in "
            "memory; lower --size, or use a directory of images, which is streamed.",
        )
        images = torch.empty(count, 3, size, size, dtype=torch.uint8)
        progress = show_progress(self.stream(range(count), size), "Reading", count)
        for index, pixels in enumerate(progress):
            images[index] = pixels
        return images


def open_data(source: str, flag: str = "--data") -> Dataset:
    """A built-in data set, a directory, a zip archive, or an .npz or .npy file."""
    if source in BUILT_IN_DATA and Path(source).exists():
        log_message(f"Using the built-in {source}. For the path of that name, write ./{source}")
    if source == "shapes":
        return open_shapes()
    if source in BUILT_IN_DATA:
        return open_fashion_mnist()
    path = Path(source).resolve()
    choices = "shapes, fashion-mnist, a directory, or a .zip, .npz or .npy file"
    check_condition(path.exists(), f"{source} does not exist; set {flag} to {choices}.")
    if path.is_dir():
        return open_files(str(path), path)
    if path.suffix.lower() == ".zip":
        return open_files(str(path), open_zip(path))
    is_array_file = path.suffix.lower() in (".npz", ".npy") or zipfile.is_zipfile(path)
    check_condition(is_array_file, f"{flag} ({source}) must be {choices}.")
    arrays = open_arrays(path)
    images = arrays.pop("images", None) or arrays.pop("arr_0", None)
    if images is None:
        keys = abbreviate_names(list(arrays))
        raise UserError(f"{source} has no array named images or arr_0; rename one of: {keys}.")
    data = create_array_dataset(str(path), images, None)
    labels = find_array_labels(path, arrays, len(data.labels))
    return replace(data, labels=labels.indices, class_names=labels.names, label_error=labels.error)


def open_shapes() -> Dataset:
    render_chunk = cache(render_shapes)

    def read_shape(index: int, size: int | None) -> Image.Image:
        chunk, offset = divmod(index, 100)
        return Image.fromarray(render_chunk(chunk)[offset])

    labels = Labels(np.arange(20_000) // 100 % len(SHAPE_NAMES), SHAPE_NAMES)
    return Dataset("shapes", *labels, read_shape)


def open_fashion_mnist() -> Dataset:
    images, labels = map(read_fashion_file, FASHION_SHA256)
    data = create_array_dataset("fashion-mnist", images[16:].reshape(-1, 28, 28), labels[8:])
    return replace(data, class_names=BUILT_IN_CLASS_NAMES["fashion-mnist"])


def read_fashion_file(name: str) -> np.ndarray:
    path = FASHION_DEBIAN_DIRECTORY / f"{name}.gz"
    if not path.exists():
        path = download_file(f"{FASHION_URL}/{path.name}", f"fashion-{path.name}")
    with wrap_read_errors(path, "Fashion-MNIST"):
        content = gzip.decompress(path.read_bytes())
    message = f"{path} does not match its checksum; delete it and run again."
    check_condition(hashlib.sha256(content).hexdigest() == FASHION_SHA256[name], message)
    return np.frombuffer(content, np.uint8)


def find_channel_axis(name: str, shape: tuple[int, ...]) -> int:
    """0 or 2, for an image of `shape`. If both have a channel count, the image must be square."""
    axes = [axis for axis in (0, 2) if shape[axis] in (1, 3, 4)]
    if len(axes) == 2:
        axes = [axis for axis in axes if shape[1] == shape[2 - axis]]
    message = f"{name} has images of shape {list(shape)}, with no unambiguous channel axis"
    check_condition(len(axes) == 1, f"{message}; save them as [N, H, W, 3] with H > 4.")
    return axes[0]


def create_array_dataset(
    name: str, images: np.ndarray | StoredArray, labels: np.ndarray | None
) -> Dataset:
    shape = images.shape
    check_condition(
        images.dtype == np.uint8 and len(shape) in (3, 4) and min(shape) > 0,
        f"{name} must hold uint8 images as [N, H, W, C], [N, C, H, W] or [N, H, W], "
        f"not {images.dtype} {list(shape)}.",
    )
    is_single_image = len(shape) == 3 and shape[2] == 3 and shape[1] > 4
    message = f"{name} has shape {list(shape)}, like one RGB image; save it as [N, H, W, 3]."
    check_condition(not is_single_image, message)
    channel_axis = find_channel_axis(name, shape[1:]) if len(shape) == 4 else 2

    def read_row(index: int, size: int | None) -> Image.Image:
        pixels = np.moveaxis(np.atleast_3d(images[index]), channel_axis, 2)
        return convert_to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))

    size = min(shape[2:] if channel_axis == 0 else shape[1:3])
    values = np.zeros(shape[0], int) if labels is None else labels
    return Dataset(name, *create_labels(name, values, shape[0]), read_row, size)


def open_files(name: str, root: FilePath) -> Dataset:
    """The images below `root`. Videos are listed too, so that reading them reports them."""
    images: dict[Parts, list[str]] = {}
    annotations = []
    label_suffixes = tuple(LABEL_EXTENSIONS)
    for parts, names in list_files(root, IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | LABEL_EXTENSIONS):
        for file_name in names:
            file = "/".join((*parts, file_name))  # a string: 600,000 paths take seconds to create
            if file_name.lower().endswith(label_suffixes):
                annotations.append(file)
            else:
                images.setdefault(parts, []).append(file)
    check_condition(images, f"There are no images in {name}.")
    classes = assign_classes(root, images)
    files = [file for parts in classes.labels for file in images[parts]]
    indices = np.repeat(list(classes.labels.values()), [len(images[p]) for p in classes.labels])
    labels = find_file_labels(root, files, annotations, Labels(indices, classes.names))

    def read_file(index: int, size: int | None) -> Image.Image:
        return read_image(root / files[index], size)

    return Dataset(name, *labels, read_file, root=root, files=files, split=classes.split)


class TrainingSet:
    """Batches of uint8 images and their labels, sampled with replacement.

    A small set is preloaded, so an unreadable file is an error before training. A large directory
    or archive is streamed by threads, and an unreadable file is reported and replaced.
    """

    def __init__(self, data: Dataset, size: int) -> None:
        check_size(size)
        if data.label_error:
            raise UserError(data.label_error)
        self.data = data
        self.size = size
        self.labels = torch.from_numpy(data.labels)
        self.class_count = len(data.class_names)
        self.preloaded_images: Tensor | None = None
        self.executor = ThreadPoolExecutor()
        self.prefetch_futures: dict[tuple[int, int, int], list[Future[tuple[Tensor, Tensor]]]] = {}
        self.unreadable_indices: set[int] = set()
        self.lock = threading.Lock()
        file_count = len(data.files)
        if file_count <= MAX_PRELOADED_FILES and file_count * 3 * size**2 <= MAX_PRELOADED_BYTES:
            self.preloaded_images = data.read_all(size)
            self.fingerprint = hash_tensors([self.preloaded_images, self.labels])
        else:
            self.read_example(0)  # raises now if no file is readable
            file_sizes = torch.tensor([get_file_size(data.root / file) for file in data.files])
            self.fingerprint = hash_tensors([self.hash_file_names(), file_sizes, self.labels])

    def hash_file_names(self) -> Tensor:
        return torch.tensor(zlib.crc32(os.fsencode("\n".join(self.data.files))))

    @cached_property
    def legacy_fingerprint(self) -> str:
        """What earlier runs stored: it omits file sizes, and decodes JPEGs at full scale."""
        if self.preloaded_images is None:
            return hash_tensors([self.hash_file_names(), self.labels])
        if not self.data.files:
            return self.fingerprint
        full_scale = replace(self.data, read_image=lambda i, _: self.data.read_image(i, None))
        return hash_tensors([full_scale.read_all(self.size), self.labels])

    def has_fingerprint(self, stored: str) -> bool:
        return stored == self.fingerprint or stored == self.legacy_fingerprint

    def describe(self) -> str:
        path = Path(self.data.name)
        source = path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path
        split = f" (split {self.data.split})" if self.data.split else ""
        images = "1 image" if len(self.labels) == 1 else f"{len(self.labels):,} images"
        classes = "1 class" if self.class_count == 1 else f"{self.class_count:,} classes"
        return (
            f"Found {images} in {source}{split}, used at {self.size}x{self.size}, "
            f"in {classes}: {abbreviate_names(self.data.class_names)}."
        )

    def sample_indices(self, n: int, seed: int, step: int) -> np.ndarray:
        return np.random.default_rng([seed, step, get_rank()]).integers(len(self.labels), size=n)

    def batch(self, n: int, seed: int, step: int, lookahead: int = 2) -> tuple[Tensor, Tensor]:
        """uint8 [n, 3, size, size] and labels [n]. Streaming prefetches `lookahead` steps."""
        if self.preloaded_images is not None:
            indices = self.sample_indices(n, seed, step)
            return self.preloaded_images[indices], self.labels[indices]
        keys = [(n, seed, step + offset) for offset in range(lookahead + 1)]
        for key in keys:
            if key not in self.prefetch_futures:
                self.prefetch_futures[key] = [
                    self.executor.submit(self.read_example, index)
                    for index in self.sample_indices(*key).tolist()
                ]
        examples = [future.result() for future in self.prefetch_futures.pop(keys[0])]
        pixels, labels = zip(*examples, strict=True)
        return torch.stack(pixels), torch.stack(labels)

    def read_example(self, first_index: int) -> tuple[Tensor, Tensor]:
        """The image at `first_index` and its label, or a fixed substitute if it is unreadable."""
        # A stride coprime to `count` visits every index. Near the golden ratio, it also gives
        # adjacent unreadable files different substitutes.
        count = len(self.labels)
        stride = next(s for s in itertools.count(round(0.618 * count)) if math.gcd(s, count) == 1)
        for attempt in range(count):
            index = (first_index + attempt * stride) % count
            if index in self.unreadable_indices:
                continue
            try:
                return self.data.read_pixels(index, self.size), self.labels[index]
            except UserError as error:
                with self.lock:
                    if index not in self.unreadable_indices:
                        log_message(f"{error} Skipping it.")
                    self.unreadable_indices.add(index)
        raise UserError(f"None of the {count:,} files in {self.data.name} can be read as an image.")
