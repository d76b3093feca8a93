import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from PIL import Image, ImageOps

from conftest import CPU, SEEDS, make_pixels, save_image
from nanoturbo import images
from nanoturbo.images import convert_to_pil, convert_to_tensor, is_own_image, read_image
from nanoturbo.messages import UserError


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_images_are_read_as_a_viewer_displays_them():
    rgb = make_pixels(6, 9, 3)
    gray = make_pixels(6, 9)
    save_image("rotated.png", np.rot90(rgb), exif=create_exif(6))
    save_image("opaque.png", np.dstack([rgb, np.full_like(gray, 255)]))
    save_image("transparent.png", np.dstack([rgb, np.zeros_like(gray)]))
    save_image("gray.png", gray)
    save_image("16.png", gray.astype(np.uint16) * 257)
    save_image("16.pgm", gray.astype(np.uint16) * 257)
    Image.fromarray(gray).convert("P").save("palette.png")
    Image.fromarray(rgb).convert("CMYK").save("cmyk.tif")
    expected = dict.fromkeys(["rotated.png", "opaque.png", "cmyk.tif"], rgb)
    expected |= dict.fromkeys(["gray.png", "16.png", "16.pgm", "palette.png"], gray[..., None])
    expected["transparent.png"] = 255
    for name, pixels in expected.items():
        assert (np.array(read_image(Path(name))) == pixels).all(), name


def test_transparent_level_of_16_bit_grayscale_is_white():
    image = Image.fromarray(np.array([[0, 15, 0x8000]], np.uint16))
    image.info["transparency"] = 15
    assert np.array(images.convert_to_rgb(image))[0, :, 0].tolist() == [0, 255, 128]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_image_of_unknown_range_is_rejected(dtype):
    save_image("wide.tif", make_pixels(8, 8).astype(dtype))
    with pytest.raises(UserError, match="wide.tif holds values of unknown range"):
        read_image(Path("wide.tif"))


@pytest.mark.parametrize("extension", ["gif", "webp", "png", "tif", "mpo"])
def test_multiple_frames_are_rejected_unless_they_are_views_of_one_photo(extension):
    path = Path(f"frames.{extension}")
    frames = [Image.new("RGB", (8, 8), color) for color in ("black", "white")]
    frames[0].save(path, save_all=True, append_images=frames[1:])
    if extension == "mpo":
        assert np.array(read_image(path)).max() == 0
    else:
        with pytest.raises(UserError, match=f"{path} has several frames"):
            read_image(path)


def test_camera_raw_file_is_not_read_as_its_tiff_thumbnail():
    save_image("photo.NEF", format="TIFF")
    with pytest.raises(UserError, match="photo.NEF.*convert"):
        read_image(Path("photo.NEF"))


@pytest.mark.parametrize("orientation", [1, 6])
def test_jpeg_decodes_at_reduced_scale_and_matches_full_scale(orientation):
    photo = Image.fromarray(make_pixels(9, 12, 3)).resize((801, 601), Image.Resampling.BICUBIC)
    photo.save("photo.jpg", exif=create_exif(orientation))
    with Image.open("photo.jpg") as image:
        expected = np.array(ImageOps.fit(ImageOps.exif_transpose(image), (32, 32)), int)
    assert np.abs(np.array(read_image(Path("photo.jpg"), 32)) - expected).mean() < 1
    for size, decoded_height in ((32, 76), (64, 151), (256, 601)):
        with Image.open("photo.jpg") as image:
            images.reduce_jpeg(image, size)
            assert image.height == decoded_height


@pytest.mark.parametrize("side, is_accepted", [(15_000, True), (18_000, False), (60_000, False)])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_is_checked_from_the_header(side, is_accepted):
    save_image("large.png")
    content = bytearray(Path("large.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("large.png").write_bytes(content)
    if is_accepted:
        with images.open_image(Path("large.png")) as image:
            assert image.size == (side, side)
    else:
        with pytest.raises(UserError, match="large.png exceeds the limit of 300,000,000 pixels"):
            read_image(Path("large.png"))


@given(SEEDS)
def test_pixels_survive_a_round_trip_through_floats(seed):
    pixels = torch.from_numpy(make_pixels(2, 3, 5, 7, seed=seed))
    floats = images.normalize_pixels(pixels, CPU)
    torch.testing.assert_close(floats, 2 * pixels.float() / 255 - 1)
    assert torch.equal(torch.stack(list(map(convert_to_tensor, convert_to_pil(floats)))), pixels)
    gray = convert_to_tensor(convert_to_pil(floats[:, :1])[0])
    assert torch.equal(gray, pixels[0, :1].expand(3, -1, -1))


def test_non_finite_images_are_rejected():
    with pytest.raises(UserError, match="not finite"):
        convert_to_pil(torch.full((1, 3, 2, 2), torch.nan))


@pytest.mark.parametrize("caption", ["cat", "猫 кошка 🐈", "\udcff"])
def test_grid_holds_every_tile_under_any_caption(caption):
    tiles = [Image.new("RGB", (42, 42), (level, 0, 1)) for level in range(5)]
    images.save_image_grid(Path("grid.png"), {caption: tiles[:1], "all": iter(tiles[1:])}, 3)
    pixels = np.array(read_image(Path("grid.png")))
    assert [(pixels == (level, 0, 1)).all(-1).sum() for level in range(5)] == [84 * 84] * 5


def test_only_marked_files_are_our_own():
    images.save_image_grid(Path("grid.png"), {"": [Image.new("RGB", (8, 8))]})
    save_image("stream.gif", comment=images.SOFTWARE_NAME)
    save_image("photo.png")
    save_image("photo.gif", comment="another tool")
    Path("empty.png").touch()
    own_names = {path.name for path in Path().iterdir() if is_own_image(path)}
    assert own_names == {"grid.png", "stream.gif"}
