"""Kernel files, as people save them."""

import numpy as np
import pytest
import tifffile
from astropy.io import fits

from haloband import RefusedError
from haloband.workers.formats.kernels import load_array

KERNEL = np.array([[1, -2.5, 3], [0.25, 5, 1e-3]])


@pytest.mark.parametrize(
    "text",
    [
        "1,-2.5,3\n0.25,5,1e-3",
        "\ufeff1, -2.5, 3\r\n\r\n0.25, 5, 0.001\r\n\r\n",
        "1;-2,5;3\r0,25;5;0,001\r",
        "sep=;\n1;−2.5;3;;\n;;;;\n0.25;5;1E-03;;\n",
        "1\t-2,5\t3\n0,25\t5\t0,001\n",
        "# a comment, with a comma\n   1   -2.5  3\n  .25  +5    1e-3  # another\n",
        '"1","-2,5","3"\n"0,25","5","0,001"\n',
        "1 -2,5 3\n0,25 5 0,001\n",
        ",1,-2.5,3\n,0.25,5,0.001\n",
    ],
)
def test_text(text, tmp_path):
    (tmp_path / "k.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(load_array(tmp_path / "k.csv"), KERNEL)


@pytest.mark.parametrize(("text", "shape"), [("1 2 1", (1, 3)), ("1\n2\n1", (3, 1)), ("7", (1, 1))])
def test_text_has_two_axes(text, shape, tmp_path):
    (tmp_path / "k.txt").write_text(text)
    assert load_array(tmp_path / "k.txt").shape == shape


@pytest.mark.parametrize("kernel", [[[0, 1, 2], [-1, 0, 1], [-2, -1, 0]], [[0, 1], [0, 0]]])
def test_kernels_that_only_look_unclear(kernel, tmp_path):
    np.savetxt(tmp_path / "k.csv", kernel, "%d", ",")
    assert load_array(tmp_path / "k.csv").tolist() == kernel


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no numbers"),
        (b"a,b\n1,2", "line 1: 'a' is not a number"),
        (b"1,2\n\n3", "line 3 has 1 numbers and the first has 2"),
        (b"1,,2\n1,2,3", "line 1: '' is not a number"),
        (b"1\t\t2\n1\t\t3\n", "line 1: '' is not a number"),
        (b"1,#DIV/0!\n2,#DIV/0!", "'#DIV/0!' is not a number"),
        (b"0,25\n0,5\n0,25\n", "'0,25' may mark decimals or part two weights"),
        (b"0,1,2\n1,2,1\n2,4,2\n1,2,1\n", "line 1 may be the numbers of the columns"),
        (b"1,234;2\n3;4", "decimals or thousands"),
        ("1,2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_unclear_text_is_refused(data, cause, tmp_path):
    (tmp_path / "k.csv").write_bytes(data)
    with pytest.raises(RefusedError, match=cause):
        load_array(tmp_path / "k.csv")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("k.npy", np.save),
        ("k.TIF", tifffile.imwrite),
        ("k.fits", fits.writeto),
        ("k.fits.gz", fits.writeto),
        ("k.fits", lambda path, kernel: fits.ImageHDU(kernel[None, None]).writeto(path)),
    ],
)
def test_binary(name, save, tmp_path):
    save(tmp_path / name, KERNEL)
    np.testing.assert_array_equal(load_array(tmp_path / name), KERNEL)


def test_weights_keep_their_axes(tmp_path):
    np.save(tmp_path / "w.npy", KERNEL[None, None])
    assert load_array(tmp_path / "w.npy").shape == (1, 1, 2, 3)


def test_pickles_and_missing_files_are_refused(tmp_path):
    np.save(tmp_path / "k.npy", np.array([{}]))
    for name, cause in (("k.npy", "Python objects"), ("absent.csv", "(?i)no such file")):
        with pytest.raises(RefusedError, match=cause):
            load_array(tmp_path / name)
