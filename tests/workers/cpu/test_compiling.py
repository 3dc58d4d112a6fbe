"""Other vector units, and the cache of machine code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from haloband.workers.cpu import cache
from haloband.workers.cpu.unit import host_unit

SCRIPT = "import numpy, haloband; print(haloband.correlate(numpy.eye(2), [[3]]).sum())"


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[3],
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def every_leaf():
    """The modules that have a `build`."""
    folder = Path(cache.__file__).parent / "leaves"
    return sorted(file.stem for file in folder.glob("*.py") if "\ndef build(" in file.read_text())


@pytest.mark.skipif(host_unit().name != "avx512", reason="the other tests run this machine's code")
def test_every_leaf_is_right_under_avx2():
    assert python("-m", "tests.workers.cpu.tour", HALOBAND_VECTOR_UNIT="avx2").split() == [
        "avx2",
        *every_leaf(),
    ]


@pytest.mark.skipif(host_unit().name == "neon", reason="the other tests run it")
def test_every_leaf_compiles_for_neon():
    assert python(
        "-m", "tests.workers.cpu.tour", "--neon", HALOBAND_VECTOR_UNIT="neon"
    ).split() == ["neon", *every_leaf()]


def test_damaged_code_is_compiled_again(tmp_path):
    assert python("-c", SCRIPT, HALOBAND_CACHE_DIR=str(tmp_path)) == "6.0"
    files = {file: file.read_bytes() for file in (tmp_path / "leaves").iterdir() if not file.suffix}
    assert files
    assert not (tmp_path / "leaves").stat().st_mode & 0o077
    for file, code in files.items():
        file.write_bytes(code[:-200] + bytes(200))
    assert python("-c", SCRIPT, HALOBAND_CACHE_DIR=str(tmp_path)) == "6.0"
    assert all(file.read_bytes()[-200:] != bytes(200) for file in files)


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path):
    (tmp_path / "leaves").mkdir()
    (tmp_path / "leaves").chmod(0o777)
    assert python("-c", SCRIPT, HALOBAND_CACHE_DIR=str(tmp_path)) == "6.0"
    assert not list((tmp_path / "leaves").iterdir())
