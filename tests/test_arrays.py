import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conftest import SEEDS, make_pixels
from nanoturbo.arrays import open_arrays
from nanoturbo.messages import UserError

WRITERS = [(np.savez, "a.npz"), (np.savez_compressed, "a.npz"), (np.save, "a.npy")]


@pytest.mark.parametrize("save, name", WRITERS)
@pytest.mark.parametrize("order", "CF")
@given(SEEDS, st.sampled_from(["u1", ">f4", "i8"]), st.lists(st.integers(0, 8), min_size=1))
def test_rows_match_numpy_in_any_order(save, name, order, seed, dtype, rows):
    expected = make_pixels(9, 5, 6, seed=seed).astype(dtype, order=order)
    save(name, expected)
    stored = open_arrays(Path(name))["arr_0"]
    assert (stored.shape, stored.dtype, stored.path) == (expected.shape, expected.dtype, Path(name))
    assert np.array_equal([stored[row] for row in rows], expected[rows])
    assert np.array_equal(stored.array, expected)
    assert np.array_equal(stored[0], expected[0])


@pytest.mark.parametrize("extra_zip_bytes", [0, 10**15])
def test_header_larger_than_its_file_is_rejected(extra_zip_bytes):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 8, 8, 3)}
    with zipfile.ZipFile("bad.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("arr_0.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, header)
        archive.infolist()[0].file_size += extra_zip_bytes
    with pytest.raises(UserError, match="truncated at arr_0"):
        open_arrays(Path("bad.npz"))


@pytest.mark.parametrize("save, name", WRITERS)
@pytest.mark.parametrize("length", [0, 20, -1])
def test_truncated_file_is_named(save, name, length):
    save(name, make_pixels(4, 8, 8))
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    with pytest.raises(UserError, match=name):
        open_arrays(Path(name))


def test_object_array_is_never_unpickled():
    np.savez("a.npz", names=np.array([{}, {}]), text="scalar")
    arrays = open_arrays(Path("a.npz"))
    assert arrays["text"].array.item() == "scalar"
    with pytest.raises(UserError, match="allow_pickle"):
        arrays["names"].array.tolist()
