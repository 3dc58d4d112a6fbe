"""Leaves touch nothing outside their arrays: the pages on either side are made unreadable."""

import ctypes
import mmap

import numpy as np
import pytest

from tests import cases
from tests.reference import assert_same_bits

libc = ctypes.CDLL(None)


def fenced(array, at_end):
    """A copy of `array` that starts or ends at a fence."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + size):
        assert libc.mprotect(ctypes.c_void_p(pages.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("make", [cases.filter_case, cases.conv_case])
def test_nothing_past_an_array_is_touched(make, seed):
    case = make(seed)
    expected = case.run()
    for at_end in (False, True):
        fenced_case = case._replace(image=fenced(case.image, at_end))
        assert_same_bits(fenced_case.run(out=fenced(np.zeros_like(expected), at_end)), expected)
