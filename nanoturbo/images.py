"""Reading image files, converting between images and tensors, and drawing grids."""

import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from nanoturbo.files import write_atomically
from nanoturbo.messages import UserError, check_condition, wrap_read_errors

type FilePath = Path | zipfile.Path

SOFTWARE_NAME = "nanoturbo"  # marks our output: a PNG's "Software" text, or a GIF's comment
MAX_IMAGE_SIZE = 4096  # the largest --size
MAX_IMAGE_PIXELS = 300_000_000  # of one file; `open_image` enforces it instead of Pillow's warning
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

NON_RASTER_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF"}
PILLOW_EXTENSIONS = {
    extension
    for extension, format_name in Image.registered_extensions().items()
    if format_name not in NON_RASTER_FORMATS
}
RAW_EXTENSIONS = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2"}
UNSUPPORTED_EXTENSIONS = {".dcm", ".exr", ".hdr", ".heic", ".heif", ".hif", ".jxl", ".jxr"}
# Files that cannot be decoded are listed too, so that they are reported and not omitted.
IMAGE_EXTENSIONS = PILLOW_EXTENSIONS | RAW_EXTENSIONS | UNSUPPORTED_EXTENSIONS
VIDEO_EXTENSIONS = {
    ".3gp",
    ".avi",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".webm",
    ".wmv",
}


@contextmanager
def open_image(path: FilePath) -> Iterator[Image.Image]:
    """Read the header of `path`. Any failure, in the block too, is a `UserError` that names it."""
    extension = path.suffix.lower()
    unsupported = f"Cannot read {path} as an image; convert it to PNG or JPEG, or remove it."
    too_large = f"{path} exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down."
    video = f"{path} is a video file; extract its frames as images, or remove it."
    check_condition(extension not in VIDEO_EXTENSIONS, video)
    check_condition(extension not in RAW_EXTENSIONS, unsupported)  # Pillow would read a thumbnail
    with wrap_read_errors(str(path), "an image"), path.open("rb") as file:
        try:
            image = Image.open(file)
        except UnidentifiedImageError as error:
            raise UserError(unsupported) from error
        except Image.DecompressionBombError as error:
            raise UserError(too_large) from error
        check_condition(image.width * image.height <= MAX_IMAGE_PIXELS, too_large)
        yield image


def is_animation(image: Image.Image) -> bool:
    """The further frames of an MPO or PSD file are other views or layers of one still image."""
    return getattr(image, "is_animated", False) and image.format not in ("MPO", "PSD")


def reduce_jpeg(image: Image.Image, size: int) -> Image.Image:
    """The central square of a large JPEG at `size`. Any other `image` is returned unchanged.

    It is decoded at 1/2, 1/4 or 1/8 scale, leaving a factor of at least 2 to the bicubic filter.
    """
    full_size = image.size
    draft = image.draft(None, (2 * size, 2 * size))
    if draft is None or image.size == full_size:
        return image
    _, (_, _, width, height) = draft  # fractional; `image.size` is rounded up
    side = min(width, height)
    box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    return image.resize((size, size), Image.Resampling.BICUBIC, box)


def read_image(path: FilePath, size: int | None = None) -> Image.Image:
    """A still image, upright and in RGB; with `size`, its central square at that size."""
    with open_image(path) as image:
        message = f"{path} has several frames; save each as a still image, or remove it."
        check_condition(not is_animation(image), message)
        is_unbounded = image.mode == "F" or (image.mode == "I" and image.format != "PPM")
        message = f"{path} holds values of unknown range; save it with 8 or 16 unsigned bits."
        check_condition(not is_unbounded, message)
        if size is not None:
            image = reduce_jpeg(image, size)
        ImageOps.exif_transpose(image, in_place=True)
        return resize_to_square(convert_to_rgb(image), size)


def is_own_image(path: FilePath) -> bool:
    """Whether `path` is a PNG or GIF file that is marked with `SOFTWARE_NAME`."""
    try:
        with open_image(path) as image:
            info = image.info
    except UserError:
        return False
    return info.get("Software") == SOFTWARE_NAME or info.get("comment") == SOFTWARE_NAME.encode()


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, composited on white where `image` is transparent."""
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white
        levels = np.array(image)
        levels[levels == image.info.get("transparency", -1)] = 65535
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resize_to_square(image: Image.Image, size: int | None) -> Image.Image:
    if size is None or image.size == (size, size):
        return image
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def convert_to_tensor(image: Image.Image, size: int | None = None) -> Tensor:
    """uint8 [3, H, W] from an RGB image; with `size`, its central square at that size."""
    return torch.from_numpy(np.array(resize_to_square(image, size))).permute(2, 0, 1)


def normalize_pixels(pixels: Tensor, device: torch.device) -> Tensor:
    """uint8 to floats in [-1, 1], on `device`."""
    return pixels.to(device, non_blocking=True) / 127.5 - 1


def quantize_pixels(images: Tensor) -> Tensor:
    """Floats in [-1, 1] to the nearest uint8, on the CPU."""
    return ((images + 1) * 127.5 + 0.5).clamp(0, 255).to("cpu", torch.uint8)


def convert_to_pil(images: Tensor) -> list[Image.Image]:
    """RGB images from floats in [-1, 1], shaped [B, 3, H, W] or [B, 1, H, W]."""
    check_condition(images.isfinite().all(), "The model produced images that are not finite.")
    pixels = quantize_pixels(images).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    return [Image.fromarray(array) for array in pixels.numpy()]


def make_image_grid(panels: Mapping[str, Iterable[Image.Image]], columns: int) -> Image.Image:
    """Stack `panels` vertically, each below its caption. Small images are enlarged."""
    image_lists = [list(images) for images in panels.values()]
    image_size = image_lists[0][0].width
    tile_size = image_size * max(1, 84 // image_size)
    stride = tile_size + 2
    caption_height = 26
    row_count = math.ceil(max(map(len, image_lists)) / columns)
    panel_height = caption_height + row_count * stride
    grid = Image.new("RGB", (columns * stride + 2, len(panels) * panel_height), "white")
    for panel_index, (caption, images) in enumerate(zip(panels, image_lists, strict=True)):
        top = panel_index * panel_height
        ImageDraw.Draw(grid).text((4, top + 4), caption, "black", font_size=15)
        for index, image in enumerate(images):
            row, column = divmod(index, columns)
            tile = image.resize((tile_size, tile_size), Image.Resampling.NEAREST)
            grid.paste(tile, (2 + column * stride, top + caption_height + row * stride))
    return grid


def save_own_image(path: Path, image: Image.Image) -> None:
    """Write a PNG file that `is_own_image` recognizes."""
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Software", SOFTWARE_NAME)
    with write_atomically(path) as file:
        image.save(file, "PNG", pnginfo=chunks)


def save_image_grid(
    path: Path, panels: Mapping[str, Iterable[Image.Image]], columns: int = 10
) -> None:
    save_own_image(path, make_image_grid(panels, columns))
