"""Array calls on arrays that are not NumPy's."""

import dask.array
import h5py
import numpy as np
import pytest
import xarray
import zarr

import haloband as hb
from tests.workers.formats.helpers import BLUR, assert_close, blurred, noise

ARRAY = noise((90, 70, 3), "uint16")


class Tensor:
    """Offers its memory as PyTorch and JAX do."""

    def __init__(self, array, device=1):
        self.__dlpack__, self.device = array.__dlpack__, device

    def __dlpack_device__(self):
        return self.device, 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: zarr.create_array({}, data=array, chunks=(16, 32, 1)),
        lambda array: dask.array.from_array(array, ((20, 70), 30, 3)),
        xarray.DataArray,
        lambda array: xarray.DataArray(array).chunk(25),
        np.ma.array,
        Tensor,
    ],
)
def test_same_bits_as_numpy(wrap):
    result = BLUR(wrap(ARRAY), bands=4)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, BLUR(ARRAY))
    assert hb.plan(wrap(ARRAY), BLUR).shape == ARRAY.shape


@pytest.mark.parametrize("chunks", [None, (16, 32, 3)])
def test_hdf5(chunks, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        dataset = file.create_dataset("image", data=ARRAY.astype(">u2"), chunks=chunks)
        np.testing.assert_array_equal(BLUR(dataset, bands=4), BLUR(ARRAY))


def test_a_lazy_array_is_never_read_whole():
    class Lazy:
        shape, dtype, chunks, largest = (4096, 4096), np.dtype("u1"), (256, 256), 0

        def __getitem__(self, index):
            part = np.broadcast_to(np.uint8(3), self.shape)[index]
            self.largest = max(self.largest, part.size)
            return part

    lazy = Lazy()
    assert (BLUR(lazy, dtype="same", memory="8MiB") == 3).all()
    assert 0 < lazy.largest < 4 << 20


def test_dimension_names_give_the_axes():
    planes = noise((5, 30, 40), "float32")
    planes[1, 9, 9] = -1
    named = xarray.DataArray(planes, dims=("time", "lat", "lon"), attrs={"nodata": -1})
    assert_close(BLUR(named), blurred(np.ma.masked_equal(planes, -1)))
    with pytest.raises(hb.RefusedError, match="axes"):
        BLUR(xarray.DataArray(planes))


@pytest.mark.parametrize("wrap", [lambda array: array, dask.array.from_array])
def test_masked_samples_are_missing(wrap):
    masked = np.ma.array(noise((30, 40)), mask=noise((30, 40), bool, seed=1))
    assert_close(BLUR(wrap(masked)), blurred(masked))
    assert BLUR(wrap(masked), dtype="same").dtype == np.uint8
    np.testing.assert_array_equal(BLUR(wrap(masked), nodata="none"), BLUR(masked.data))


@pytest.mark.parametrize("wrap", [np.ma.array, xarray.DataArray, Tensor])
def test_out_may_not_overlap(wrap):
    array = noise((9, 9), "float32")
    with pytest.raises(hb.RefusedError, match="overlaps"):
        BLUR(wrap(array), out=array)


def test_a_tensor_on_a_card_is_refused():
    with pytest.raises(hb.RefusedError, match="on a GPU: set device to cuda"):
        BLUR(Tensor(ARRAY, device=2))
