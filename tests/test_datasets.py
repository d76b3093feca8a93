import hashlib
import json
import shutil
import tarfile
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from conftest import ROOT, SEEDS, make_pixels, save_image
from nanoturbo import datasets
from nanoturbo.datasets import TrainingSet, create_array_dataset, open_data
from nanoturbo.messages import UserError


@pytest.fixture
def open_streamed(monkeypatch):
    def open_streamed(source):
        with monkeypatch.context() as patch:
            patch.setattr(datasets, "MAX_PRELOADED_FILES", 0)
            return TrainingSet(open_data(source), 8)

    return open_streamed


def save_photos():
    for index in range(6):
        save_image(f"photos/{index % 2}/{index}.png", make_pixels(9, 12, 3, seed=index))


def read_rows(data, indices):
    return torch.stack(list(data.stream(indices))).permute(0, 2, 3, 1).numpy()


def hash_arrays(*arrays):
    content = b"".join(str(list(array.shape)).encode() + array.tobytes() for array in arrays)
    return hashlib.sha256(content).hexdigest()[:16]


@pytest.mark.downloads
def test_fashion_mnist_has_its_published_statistics():
    images = TrainingSet(open_data("fashion-mnist"), 28)
    assert images.labels.bincount().tolist() == [6000] * 10
    assert images.labels[:4].tolist() == [9, 0, 0, 3]
    assert images.data.class_names[9] == "ankle-boot"
    assert images.preloaded_images[:, 0].double().mean() / 255 == pytest.approx(0.2860, abs=1e-4)


def test_subdirectories_are_classes():
    for name in ("b/deep/x.JPEG", "a/1.png", "a/2.PNG", "é ü/y.webp"):
        save_image(f"photos/{name}")
    assert open_data("photos").labels.tolist() == [0, 0, 1, 2]
    assert open_data("photos/a").labels.tolist() == [0, 0]
    save_image("photos/extra.png")
    with pytest.raises(UserError, match="extra.png is beside"):
        TrainingSet(open_data("photos"), 8)


def test_description_names_the_split_and_abbreviates_classes():
    for name in ("train/cat/0", "train/cat/1", "train/dog/0", "val/cat/0"):
        save_image(f"pets/{name}.png")
    expected = "Found 3 images in pets (split train), used at 4x4, in 2 classes: cat, dog."
    assert TrainingSet(open_data("pets"), 4).describe() == expected
    data = create_array_dataset("digits", make_pixels(1200, 2, 2), np.arange(1200) % 12)
    expected = "Found 1,200 images in digits, used at 2x2, in 12 classes: 0, 1, 2, 3, 4, 5, 6, 7, "
    assert TrainingSet(data, 2).describe() == expected + "8, 9 and 2 more."


def test_every_still_image_extension_is_read():
    extensions = ["jpe", "mpo", "tga", "qoi", "jp2", "pnm", "pcx", "dds", "sgi", "avif", "gif"]
    for extension in extensions:
        save_image(f"photos/0.{extension}", np.full((8, 8, 3), 90, np.uint8))
    Path("photos/paper.pdf").touch()
    pixels = open_data("photos").read_all(8)
    assert len(pixels) == len(extensions)
    assert (pixels.int() - 90).abs().max() <= 2


@pytest.mark.parametrize("name", ["truncated.png", "phone.HEIC", "camera.cr3", "clip.mp4"])
def test_unreadable_file_is_named_before_training(name):
    save_image("photos/good.png")
    content = Path("photos/good.png").read_bytes()[:80] if name.endswith("png") else b"\0\0\0 ftyp"
    Path("photos", name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        TrainingSet(open_data("photos"), 8)


@pytest.mark.parametrize("source", ["missing", "photo.png"])
def test_invalid_source_names_the_flag(source):
    save_image("photo.png")
    with pytest.raises(UserError, match="--reference.*a directory"):
        open_data(source, "--reference")


@pytest.mark.parametrize("size", [0, 10**6])
def test_absurd_size_names_the_flag_and_the_limit(size):
    save_photos()
    data = open_data("photos")
    for read in (lambda: TrainingSet(data, size), lambda: next(data.stream([0], size))):
        with pytest.raises(UserError, match="--size.*4096"):
            read()
    with pytest.raises(UserError, match="--size 4096 exceed the limit of 8 GiB"):
        TrainingSet(open_data("shapes"), 4096)


@pytest.mark.parametrize("source", ["photos", "photos.zip"])
@pytest.mark.parametrize("side", [8, 64])  # only the larger files are read by threads
def test_files_stream_in_the_requested_order(source, side, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    pixels = make_pixels(6, side, side, 3)
    for index, image in enumerate(pixels):
        save_image(f"photos/{index}.png", image)
    shutil.make_archive("photos", "zip", ".", "photos")
    order = [4, 0, 5, 5, 1, 3, 2]
    assert np.array_equal(read_rows(open_data(source), order), pixels[order])


def test_training_uses_the_central_square():
    square = make_pixels(8, 8, 3)
    save_image("photos/wide.png", np.pad(square, [(0, 0), (5, 5), (0, 0)]))
    assert np.array_equal(open_data("photos").read_all(8)[0].permute(1, 2, 0), square)


def test_npz_may_be_grayscale_unlabeled_or_labeled_with_gaps():
    gray = make_pixels(3, 8, 8)
    np.savez("plain.npz", gray)
    np.savez("gaps.npz", gray[..., None], np.array([7, 1, 7]))
    plain, gaps = (TrainingSet(open_data(name), 8) for name in ("plain.npz", "gaps.npz"))
    assert torch.equal(plain.preloaded_images, gaps.preloaded_images)
    assert np.array_equal(plain.preloaded_images[:, 2], gray)
    assert (plain.labels.tolist(), gaps.labels.tolist()) == ([0, 0, 0], [1, 0, 1])


@pytest.mark.parametrize("shape", [(5, 7, 3), (7, 5, 3), (4, 4, 3), (6, 6, 1)])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_channels_may_be_first_or_last(shape, axes):
    pixels = make_pixels(3, *shape)
    np.save("data.npy", pixels.transpose(axes))
    data = open_data("data.npy")
    assert data.size == min(shape[:2])
    assert (read_rows(data, [2, 0, 1]) == pixels[[2, 0, 1]]).all()


@pytest.mark.parametrize("save, name", [(np.savez, "data.npz"), (np.save, "data.npy")])
def test_array_is_streamed_in_constant_memory(save, name):
    save(name, np.zeros((400, 128, 128, 3), np.uint8))  # 20 MB
    tracemalloc.start()
    count = sum(1 for _ in open_data(name).stream(range(400)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400
    assert peak_bytes < 2e6


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"images": np.zeros((2, 8, 8, 3))}, "uint8"),
        ({"images": make_pixels(2, 3, 8, 3)}, r"\[3, 8, 3\], with no unambiguous channel axis"),
        ({"images": make_pixels(2, 5, 8, 8)}, "channel axis"),
        ({"images": make_pixels(8, 8, 3)}, "one RGB image"),
        ({"x": make_pixels(2, 8, 8)}, "images or arr_0"),
    ],
)
def test_ambiguous_npz_is_rejected_with_the_cause(arrays, cause):
    np.savez("bad.npz", **arrays)
    with pytest.raises(UserError, match=cause):
        open_data("bad.npz")


@given(SEEDS, st.integers(0, 10**6), st.integers(1, 9))
def test_batch_indices_and_fingerprint_follow_the_stored_format(seed, step, n):
    pixels = make_pixels(5, 3, 8, 8, seed=seed)
    labels = np.arange(5) % 3
    images = TrainingSet(create_array_dataset("data", pixels, labels), 8)
    indices = np.random.default_rng([seed, step, 0]).integers(5, size=n)
    expected = (torch.tensor(pixels[indices]), torch.tensor(labels[indices]))
    assert_close(images.batch(n, seed=seed, step=step), expected)
    assert images.fingerprint == hash_arrays(pixels, labels)


@pytest.mark.parametrize("source", ["photos", "photos.zip"])
def test_streamed_batches_equal_preloaded_batches(source, open_streamed):
    save_photos()
    shutil.make_archive("photos", "zip", "photos")
    preloaded = TrainingSet(open_data("photos"), 8)
    streamed = open_streamed(source)
    assert streamed.preloaded_images is None
    assert streamed.fingerprint == open_streamed("photos").fingerprint
    for n, step in ((5, 1), (5, 2), (4, 3), (5, 9)):
        assert_close(streamed.batch(n, 0, step), preloaded.batch(n, 0, step))


def test_streaming_replaces_adjacent_unreadable_files_and_reports_each_once(open_streamed, capsys):
    save_photos()
    preloaded = TrainingSet(open_data("photos"), 8)
    names = [f"{index:02}.heic" for index in range(30)]
    for name in names:
        Path("photos/0", name).touch()
    streamed = open_streamed("photos")
    Path("photos/0/4.png").write_bytes(b"corrupt")
    pixels, labels = streamed.batch(300, 0, 20, lookahead=0)
    for image, label in zip(pixels, labels, strict=True):
        candidates = preloaded.preloaded_images[preloaded.labels == label]
        assert any(torch.equal(image, candidate) for candidate in candidates)
    assert pixels.unique(dim=0, return_counts=True)[1].max() < 150  # no single substitute for all
    messages = capsys.readouterr().err
    assert [messages.count(name) for name in (*names, "4.png")] == [1] * 31


def test_streaming_fails_if_no_file_is_readable(open_streamed):
    Path("photos").mkdir()
    for index in range(4):
        Path(f"photos/{index}.heic").touch()
    with pytest.raises(UserError, match="None of the 4 files"):
        open_streamed("photos")


def test_streamed_fingerprint_covers_file_sizes_and_accepts_the_stored_form(open_streamed):
    save_photos()
    original = open_streamed("photos")
    names = b"0/0.png\n0/2.png\n0/4.png\n1/1.png\n1/3.png\n1/5.png"
    assert original.has_fingerprint(hash_arrays(np.array(zlib.crc32(names)), np.repeat([0, 1], 3)))
    save_image("photos/0/0.png", make_pixels(20, 20, 3))
    assert not open_streamed("photos").has_fingerprint(original.fingerprint)


def test_fingerprint_of_a_stored_run_on_jpegs_is_accepted():
    with tarfile.open(ROOT / "tests" / "fixtures" / "format1.tar.xz") as archive:
        archive.extractall()
    stored = json.loads(Path("runs/repa-dino-photos/config.json").read_text())["images"]
    images = TrainingSet(open_data("photos"), 8)
    assert images.has_fingerprint(images.fingerprint)
    assert "legacy_fingerprint" not in vars(images)  # computed only on a mismatch
    assert images.fingerprint != stored
    assert images.has_fingerprint(stored)
    assert not images.has_fingerprint("0" * 16)
    assert TrainingSet(open_data("."), 8).has_fingerprint(stored)  # without runs/ and samples/
