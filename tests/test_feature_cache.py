"""The cache of alignment targets."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import common
from conftest import (
    DINO_FLAG,
    create_tiny_model,
    make_pixels,
    read_log_rows,
    record_calls,
    run_repa,
)
from nanoturbo.feature_cache import DeviceTable, FeatureCache, FileTable


def encode_pixels(x0, labels):
    return x0.flatten(2) + labels[:, None, None]


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cache_gb", [0, 1])
def test_features_are_those_of_the_clean_image_as_mirrored_and_its_true_label(
    tiny_files, cache_gb, precision
):
    images = common.TrainingSet(common.open_data("data.npz"), 8)
    model = create_tiny_model()
    model.precision = precision
    for mirror in (False, True):  # the second must not read the first's rows
        config = common.TeacherConfig("cpu", micro_batch=7, cache_gb=cache_gb, mirror=mirror)
        cache = FeatureCache(config, images, model, encode_pixels, "pixels")
        for step in (1, 2, 3):
            batch = common.load_batch(config, images, step)
            expected = encode_pixels(batch.x0, batch.labels)
            assert_close(cache.get_features(batch).float(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("is_file", [True, False])
def test_table_returns_the_rows_that_were_written(is_file):
    rows = torch.randn(2, 4, 5).half()
    table = FileTable(Path("table.bin"), rows[0]) if is_file else DeviceTable(9, rows[0])
    table.write(np.array([6, 2]), rows)
    assert table.find_missing(np.array([0, 2, 6, 8])).tolist() == [True, False, False, True]
    assert torch.equal(table.read(np.array([2, 2, 6])), rows[[1, 1, 0]])


def test_partly_written_row_counts_as_missing():
    path = Path("table.bin")
    rows = torch.randn(2, 4, 5).half()
    FileTable(path, rows[0]).write(np.arange(2), rows)
    path.write_bytes(path.read_bytes()[:-9])
    assert FileTable(path, rows[0]).find_missing(np.arange(2)).tolist() == [False, True]


def test_features_are_computed_once_by_content_and_only_within_the_budget(
    tiny_files, skip_previews, monkeypatch
):
    def count_encoded_images(out, flags=""):
        calls.clear()
        run_repa(f"--variant dino {DINO_FLAG} --steps 10 --batch-size 6 --out {out} {flags}")
        return sum(len(images) for _, images, _ in calls) - 1  # one call finds the shape

    calls = record_calls(monkeypatch, common, "run_dinov2")
    directory = common.get_cache_directory() / "targets"
    assert count_encoded_images("uncached", "--cache-gb 5e-6") == 60
    assert not list(directory.glob("*"))
    assert 11 <= count_encoded_images("first") < 20
    shutil.copy("data.npz", "moved.npz")
    (directory / ".DS_Store").touch()
    assert count_encoded_images("cached", "--data moved.npz") == 0
    losses = [read_log_rows(out)[-1]["dino"] for out in ("uncached", "cached")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert count_encoded_images("uncentered", "--centre 0") >= 11
    np.savez("data.npz", images=make_pixels(12, 8, 8, 3, seed=1), labels=np.arange(12) % 3)
    assert count_encoded_images("changed") >= 11
