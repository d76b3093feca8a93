import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from conftest import make_pixels, save_image
from nanoturbo.datasets import TrainingSet, open_data
from nanoturbo.messages import UserError

FILES = [f"{index // 3:05}/img{index}.png" for index in range(6)]


def read_labels(source):
    images = TrainingSet(open_data(source), 8)
    return images.labels.tolist(), images.data.class_names


def save_shards(directory, labels):
    for file in FILES:
        save_image(f"{directory}/{file}")
    Path(directory, "dataset.json").write_text(json.dumps({"labels": labels}))


@pytest.mark.parametrize("directory", ["data", "data/wrapper", "data/train"])
def test_dataset_json_overrides_directories(directory):
    save_shards(directory, [[file, index % 3 * 5] for index, file in enumerate(FILES)][::-1])
    if directory == "data/train":
        save_shards("data/test", None)
    shutil.make_archive("data", "zip", "data")
    assert read_labels("data") == read_labels("data.zip") == ([0, 1, 2] * 2, ["0", "5", "10"])


def test_null_labels_are_one_class():
    save_shards("data", None)
    Path("data/metadata.csv").touch()
    assert read_labels("data") == ([0] * 6, ["0"])


@pytest.mark.parametrize(
    "labels, cause",
    [
        ([[file, 0] for file in FILES[1:]], "no label for 00000/img0.png"),
        ([[file, [0.5, 1.0]] for file in FILES], "one label"),
        ([[file, None] for file in FILES], "integers or strings"),
        (7, "JSON of the form"),
    ],
)
def test_unusable_dataset_json_prevents_training_but_not_scoring(labels, cause):
    save_shards("data", labels)
    assert len(open_data("data").labels) == 6
    with pytest.raises(UserError, match=cause):
        read_labels("data")


@pytest.mark.parametrize(
    "name", ["metadata.jsonl", "labels.csv", "styles.CSV", "imagelabels.mat", "train.txt"]
)
def test_unread_label_file_is_reported(name, capsys):
    save_image("data/a/0.png")
    Path("data", name).touch()
    with pytest.raises(UserError, match=f"{name} may hold labels.*dataset.json"):
        read_labels("data")
    save_image("data/b/0.png")
    assert read_labels("data") == ([0, 1], ["a", "b"])
    assert name in capsys.readouterr().err


def test_captions_are_reported_and_unrelated_files_are_not(capsys):
    save_image("data/0.png")
    Path("data/runs").mkdir()
    for name in ("0.txt", "README.txt", "manifest.json", "runs/curves.csv"):
        Path("data", name).touch()
    assert read_labels("data") == ([0], ["0"])
    assert capsys.readouterr().err == "Not reading labels or captions from 0.txt.\n"


@pytest.mark.parametrize(
    "arrays, names",
    [
        ({"label": [7, 1, 7]}, ["1", "7"]),
        ({"y": [[7], [1], [7]]}, ["1", "7"]),
        ({"digit": [7.0, 1.0, 7.0], "mean": np.zeros(5)}, ["1", "7"]),
        ({"species": ["猫", "dog", "猫"]}, ["dog", "猫"]),
        ({"targets": [b"dog", b"cat", b"dog"]}, ["cat", "dog"]),
        ({"labels": [7, 1, 7], "ids": [1, 2, 3]}, ["1", "7"]),
    ],
)
def test_array_labels_are_found_under_any_key(arrays, names):
    np.savez("data.npz", images=make_pixels(3, 8, 8), **arrays)
    assert read_labels("data.npz") == ([1, 0, 1], names)


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"fine": [0, 1, 1], "coarse": [0, 0, 1]}, r"ambiguous \(fine, coarse\)"),
        ({"filenames": ["a", "b", "c"]}, r"ambiguous \(filenames\)"),
        ({"y": np.eye(3)}, "one label"),
        ({"labels": np.eye(3)}, "one label"),
        ({"label": [0, 1]}, "one label"),
        ({"score": [0.5, 0.5, 1]}, "integers or strings"),
    ],
)
def test_ambiguous_array_labels_prevent_training_but_not_scoring(arrays, cause):
    np.savez("data.npz", images=make_pixels(3, 8, 8), **arrays)
    assert len(open_data("data.npz").labels) == 3
    with pytest.raises(UserError, match=cause):
        read_labels("data.npz")


def test_label_file_beside_an_npy_is_reported(capsys):
    np.save("x_train.npy", make_pixels(3, 8, 8))
    np.save("y_train.npy", [0, 1, 1])
    assert read_labels("x_train.npy") == ([0, 0, 0], ["0"])
    assert "y_train.npy" in capsys.readouterr().err
