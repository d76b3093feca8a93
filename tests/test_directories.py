import json
import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from conftest import save_image
from nanoturbo import directories
from nanoturbo.directories import assign_classes, list_files, open_zip
from nanoturbo.images import IMAGE_EXTENSIONS, save_image_grid
from nanoturbo.messages import UserError


@pytest.fixture(params=["directory", "zip"])
def list_images(request):
    def list_images(name):
        is_zip = request.param == "zip"
        root = open_zip(Path(shutil.make_archive("archive", "zip", name))) if is_zip else Path(name)
        listing = list_files(root, IMAGE_EXTENSIONS)
        return ["/".join((*parts, name)) for parts, names in listing for name in names]

    return list_images


def classify(layout):
    paths = [tuple(Path(path).parts) for path in layout.split()]
    classes = assign_classes(Path("data"), paths)
    return [classes.labels.get(path) for path in paths], classes.names, classes.split


def test_listing_is_depth_first_and_omits_hidden_entries(list_images):
    expected = ["z.png", "a/1.png", "a/2.PNG", "a/deep/x.JPEG", "a b/1.png", "é ü/y.webp"]
    for name in (*expected, ".cache/z.png", "a/.z.png", "__MACOSX/a/1.png"):
        save_image(f"photos/{name}")
    Path("photos/a/Thumbs.db").touch()
    assert list_images("photos") == expected


def test_own_output_below_the_root_is_not_data(list_images):
    expected = ["cat/0.gif", "cat/power-grid.png", "cat/probe-1.png"]
    for name in (*expected, "out/a/step-1.png", "out/a/b/c.png", "fake/0.png", "runs/probe-a.png"):
        save_image(f"project/{name}")
    Path("project/out/a/config.json").write_text(json.dumps({"format": 1, "save_every": 2}))
    Path("project/fake/manifest.json").write_text(json.dumps({"nanoturbo_files": {}}))
    for name in ("fake-grid.png", "out/probe-a.png"):
        save_image_grid(Path("project", name), {"": [Image.new("RGB", (8, 8))]})
    save_image("project/demo.gif", comment="nanoturbo")
    assert list_images("project") == expected
    assert list_images("project/fake") == ["0.png"]
    with pytest.raises(UserError, match="is a run directory"):
        list_images("project/out/a")


@pytest.mark.parametrize("content", [b"", b"\xff{", b'["nanoturbo_files"]', b'{"format": 1}', b"1"])
def test_foreign_or_malformed_json_is_ignored(list_images, content):
    save_image("photos/a/0.png")
    for name in ("manifest.json", "config.json", "a/manifest.json", "a/config.json"):
        Path("photos", name).write_bytes(content)
    assert list_images("photos") == ["a/0.png"]


def test_listing_opens_no_ordinary_image(list_images, monkeypatch):
    save_image("photos/0.png")
    monkeypatch.setattr(directories, "is_own_image", pytest.fail)
    assert list_images("photos") == ["0.png"]


def test_symlink_cycle_is_rejected():
    save_image("photos/a/1.png")
    Path("photos/a/again").symlink_to("..")
    with pytest.raises(UserError, match="again links back"):
        list(list_files(Path("photos"), IMAGE_EXTENSIONS))


def test_zip_with_backslash_separators_is_not_read_as_one_class():
    with zipfile.ZipFile("windows.zip", "w") as archive:
        archive.writestr("cat\\0.png", b"")
    with pytest.raises(UserError, match="backslashes"):
        open_zip(Path("windows.zip"))


@pytest.mark.parametrize(
    "layout, labels, names, split",
    [
        (".", [0], ["0"], None),
        ("cat", [0], ["cat"], None),
        ("dog cat/a cat/b", [1, 0, 0], ["cat", "dog"], None),
        (". cat dog", [-1, 0, 1], ["cat", "dog"], None),
        ("pets/v1/cat pets/v1/dog", [0, 1], ["cat", "dog"], None),
        ("val/cat val/dog", [0, 1], ["cat", "dog"], None),
        ("train/cat train/dog val/ant", [0, 1, None], ["cat", "dog"], "train"),
        (
            "x/Training/a x/Training/b x/Testing x/Valid/a",
            [0, 1, None, None],
            ["a", "b"],
            "x/Training",
        ),
        ("seg_train/seg_train/a seg_test/seg_test/a", [0, None], ["a"], "seg_train"),
        ("train2017 val2017", [0, None], ["train2017"], "train2017"),
        ("car train", [0, 1], ["car", "train"], None),
        ("bullet_train freight_train", [0, 1], ["bullet_train", "freight_train"], None),
        ("invalid valid", [0, 1], ["invalid", "valid"], None),
    ],
)
def test_layout_gives_expected_classes(layout, labels, names, split, capsys):
    assert classify(layout) == (labels, names, split)
    assert ("Using the split" in capsys.readouterr().err) == bool(split)


@pytest.mark.parametrize(
    "layout",
    ["val/a test/a", "train/a extra", "train val cat", "trainA trainB testA", ". train/a val/a"],
)
def test_ambiguous_splits_are_rejected(layout):
    with pytest.raises(UserError, match="ambiguous.*give one directory, such as data/"):
        classify(layout)


@given(st.lists(st.text("abC1é", min_size=1), min_size=2, unique=True), st.integers(0, 3))
def test_wrapper_directories_do_not_change_the_classes(names, depth):
    labels, class_names, _ = classify(" ".join("wrapper/" * depth + name for name in names))
    assert class_names == sorted(names)
    assert [class_names[label] for label in labels] == names
