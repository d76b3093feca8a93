"""The samples directory and its grid."""

from pathlib import Path

import pytest
from PIL import Image

from conftest import make_pixels, read_images, read_tree, save_image
from nanoturbo.images import is_own_image
from nanoturbo.messages import UserError
from nanoturbo.samples import check_samples_directory, read_manifest, write_samples

SAMPLES = Path("samples")


def write_pixels(count, images=None):
    images = images or map(Image.fromarray, make_pixels(count, 8, 8, 3))
    write_samples(SAMPLES, images, count, {"data": str(Path("data.npz").resolve()), "seed": 0})


def test_our_samples_are_replaced_as_a_whole_and_the_grid_is_outside():
    write_pixels(6)
    Path("samples/.DS_Store").touch()
    write_pixels(2)
    assert sorted(read_tree(SAMPLES)) == ["000000.png", "000001.png", "manifest.json"]
    assert (read_images(SAMPLES) == make_pixels(2, 8, 8, 3)).all()
    assert sorted(read_tree(".")) == ["samples", "samples-grid.png"]
    assert is_own_image(Path("samples-grid.png"))
    assert read_manifest(SAMPLES)["data"] == str(Path("data.npz").resolve())


@pytest.mark.parametrize("has_our_samples", [False, True])
@pytest.mark.parametrize("name", ["mine.png", "000000.png", "manifest.json", ".notes"])
def test_directory_with_a_users_file_is_rejected(name, has_our_samples):
    if has_our_samples:
        write_pixels(2)
    SAMPLES.mkdir(exist_ok=True)
    (SAMPLES / name).write_text("{}")
    with pytest.raises(UserError, match="did not write"):
        check_samples_directory(SAMPLES)


def test_users_image_is_not_replaced_by_the_grid():
    save_image("samples-grid.png")
    with pytest.raises(UserError, match="did not write samples-grid.png"):
        check_samples_directory(SAMPLES)


def test_interrupted_sampling_keeps_the_old_samples():
    def generate_images():
        yield Image.new("RGB", (8, 8))
        raise KeyboardInterrupt

    write_pixels(3)
    expected = read_tree(".")
    with pytest.raises(KeyboardInterrupt):
        write_pixels(2, generate_images())
    assert read_tree(".") == expected


def test_file_added_during_sampling_is_kept():
    def generate_images():
        save_image("samples/mine.png")
        yield Image.new("RGB", (8, 8))

    with pytest.raises(UserError, match="mine.png"):
        write_pixels(1, generate_images())
    assert list(read_tree(SAMPLES)) == ["mine.png"]


@pytest.mark.parametrize("text", ['{"data": "x", "size": 9}', "[1, 2]", "not JSON"])
def test_another_tools_manifest_is_ignored(text):
    Path("manifest.json").write_text(text)
    assert read_manifest(Path()) == {}
