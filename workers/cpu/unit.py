"""Vector units: all that the generated code needs to know of a processor."""

import functools
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from haloband.planner.errors import RefusedError


class Unit(NamedTuple):
    name: str
    width: int
    """Bytes in a vector register."""
    accumulators: int
    """Registers that a tile may fill with sums, leaving the rest for its operands."""
    register: str
    """The constraint that names a vector register in inline assembly."""
    triple: str
    cpu: str
    features: str
    masks: bool = False
    """Whether a masked load or store is as quick as a whole one."""

    def lanes(self, dtype: np.dtype[Any] | str) -> int:
        return self.width // np.dtype(dtype).itemsize


_AVX2 = "+avx2,+fma,+f16c,+bmi2,+popcnt"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
UNITS = {
    "avx512": Unit("avx512", 64, 24, "v", "x86_64", "x86-64", _AVX512, masks=True),
    "avx2": Unit("avx2", 32, 12, "x", "x86_64", "x86-64", _AVX2),
    "neon": Unit("neon", 16, 24, "w", "aarch64", "generic", "+neon"),
}


@functools.cache
def host_unit() -> Unit:
    """The widest unit of this processor, or the one that HALOBAND_VECTOR_UNIT names."""
    triple = llvm.get_process_triple()
    # LLVM cannot list the features of every ARM system, but all of them have NEON.
    arm = triple.startswith(("aarch64", "arm64"))
    present = {"neon": True} if arm else llvm.get_host_cpu_features()
    usable = [
        unit._replace(triple=triple)
        for unit in UNITS.values()
        if all(present.get(feature[1:]) for feature in unit.features.split(","))
    ]
    wanted = os.environ.get("HALOBAND_VECTOR_UNIT")
    for unit in usable:
        if wanted in (None, unit.name):
            return unit
    raise RefusedError(
        f"this processor lacks {wanted or 'AVX2 and NEON'}, which the leaves are built for: "
        + ("unset HALOBAND_VECTOR_UNIT" if usable else "run on a newer machine")
    )
