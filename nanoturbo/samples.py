"""The samples directory: PNG files and a manifest, replaced as a whole."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from nanoturbo.distributed import gather_objects, get_world_size, is_main_process
from nanoturbo.files import (
    FORMAT,
    check_writable,
    decode_stored_path,
    encode_stored_path,
    read_json,
    reserve_temporary_path,
    write_json,
)
from nanoturbo.images import is_own_image, save_image_grid
from nanoturbo.messages import UserError, check_condition, show_progress

MAX_SAMPLES = 1_000_000
GRID_IMAGE_COUNT = 100


def read_manifest(directory: Path) -> dict[str, Any]:
    """Our manifest in `directory`. If there is none, or it is another tool's, the result is {}."""
    path = directory / "manifest.json"
    try:
        manifest = read_json(path)
    except UserError:
        return {}
    if "nanoturbo_files" not in manifest:
        return {}
    return manifest | {"data": decode_stored_path(manifest.get("data"), path)}


def get_grid_path(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}-grid.png")


def check_samples_directory(directory: Path) -> None:
    """Raise unless replacing `directory` and its grid would delete only files that we wrote."""
    advice = "move it or choose another --samples"
    check_condition(
        directory.is_dir() or not directory.exists(), f"{directory} is a file; {advice}."
    )
    check_writable(directory.parent, "--samples")
    checksums = read_manifest(directory).get("nanoturbo_files", {})
    ignored_names = {".DS_Store", "Thumbs.db", *(["manifest.json"] if checksums else [])}
    for path in directory.glob("*"):
        is_ours = path.name in checksums and checksums[path.name] == zlib.crc32(path.read_bytes())
        message = f"{directory} holds {path.name}, which this script did not write; {advice}."
        check_condition(is_ours or path.name in ignored_names, message)
    grid_path = get_grid_path(directory)
    message = f"This script did not write {grid_path}, and would replace it; {advice}."
    check_condition(not grid_path.exists() or is_own_image(grid_path), message)


def write_samples(
    directory: Path, images: Iterator[Image.Image], count: int, metadata: dict[str, Any]
) -> None:
    """Fill a temporary directory, then rename it, so that two models' samples are never mixed.

    Under torchrun, `images` yields the images with index rank, rank + world size, and so on.
    """
    first_indices = range(0, count, get_world_size())
    if not is_main_process():
        for _ in first_indices:
            gather_objects(next(images, None))
        return
    with reserve_temporary_path(directory) as temporary_directory:
        new_directory = temporary_directory / "new"
        new_directory.mkdir(parents=True)
        checksums = {}
        grid_images = []
        for first_index in show_progress(first_indices, "Sampling", len(first_indices)):
            for index, image in enumerate(gather_objects(next(images, None)), first_index):
                if image is None:
                    break
                path = new_directory / f"{index:06}.png"
                image.save(path)
                checksums[path.name] = zlib.crc32(path.read_bytes())
                if index < GRID_IMAGE_COUNT:
                    grid_images.append(image)
        data = encode_stored_path(metadata["data"], directory / "manifest.json")
        manifest = {"format": FORMAT, **metadata, "data": data, "nanoturbo_files": checksums}
        write_json(new_directory / "manifest.json", manifest)
        check_samples_directory(directory)  # the user may have added files during sampling
        if directory.exists():
            directory.rename(temporary_directory / "old")
        new_directory.rename(directory)
    save_image_grid(get_grid_path(directory), {f"seed {metadata['seed']}": grid_images})
