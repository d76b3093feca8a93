"""The model and the batches that repa.py and sra.py train on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import common
from conftest import TINY_ARCH, create_inputs, create_tiny_model, make_pixels, run_repa, run_sra
from nanoturbo.teacher import load_batch, resize_pixeldit


def test_resizing_to_the_same_classes_and_size_changes_nothing():
    model = create_tiny_model(replace(TINY_ARCH, positions=4))
    assert_close(resize_pixeldit(model, 3, 8).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_new_classes_start_as_the_null_label():
    model = create_tiny_model()
    x, t, _ = create_inputs(6)
    assert_close(
        resize_pixeldit(model, 5, 8)(x, t, torch.arange(6)), model(x, t, torch.full([6], 3))
    )


def test_resized_position_table_keeps_its_rows_and_columns():
    model = create_tiny_model(replace(TINY_ARCH, positions=4))
    model.positions[:, :2] = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])  # row, then column
    grid = resize_pixeldit(model, 3, 16).positions.view(4, 4, -1)
    assert (grid[..., 0].diff(dim=0) > 0).all() and grid[..., 0].diff(dim=1).abs().max() < 1e-6
    assert_close(grid[..., 1], grid[..., 0].T)


@pytest.mark.parametrize("train", [run_repa, run_sra])
def test_init_fine_tunes_on_other_classes_and_another_size(tiny_files, skip_previews, train):
    initial_directory = train("--steps 1")
    np.savez("other.npz", images=make_pixels(5, 12, 12, 3), labels=np.arange(5))
    directory = train(f"--init {initial_directory} --data other.npz --size 12 --steps 2")
    initial, model = (common.load_model(source) for source in (initial_directory, directory))
    assert model.arch == replace(initial.arch, classes=5, positions=9)
    assert (model.card.size, Path(model.card.data).name) == (12, "other.npz")
    assert_close(model.s_embedder.state_dict(), initial.s_embedder.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mirror", [False, True])
def test_batch_keys_identify_each_image_and_its_orientation(tiny_files, mirror):
    images = common.TrainingSet(common.open_data("data.npz"), 8)
    batch = load_batch(common.TeacherConfig("cpu", batch_size=400, mirror=mirror), images, 1)
    pixels = torch.stack([images.preloaded_images, images.preloaded_images.flip(-1)], 1)
    assert_close(batch.x0, pixels.flatten(0, 1)[batch.keys] / 127.5 - 1)
    assert torch.equal(batch.labels, images.labels[batch.keys // 2])
    assert (batch.keys % 2).mean() == pytest.approx(0.5 if mirror else 0, abs=0.08)
