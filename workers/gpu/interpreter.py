"""Running leaves under Triton's interpreter, with no GPU. It stands in for CUDA's driver."""

import ctypes
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_turn = threading.Lock()
_kernels: list[tuple[Any, Sequence[np.dtype[Any]]]] = []
faults: list[BaseException] = []
"""What kernels have raised, which machine code cannot pass on."""


def load(function: Any, types: Sequence[np.dtype[Any]]) -> int:
    """A handle for a kernel whose arguments have these `types`."""
    with _turn:
        _kernels.append((function, types))
        return len(_kernels) - 1


def _launch(kernel: int, programs: int, *rest: int) -> int:
    function, types = _kernels[kernel]
    addresses = (ctypes.c_int64 * len(types)).from_address(rest[-2])
    arguments = [
        np.frombuffer(ctypes.string_at(address, kind.itemsize), kind).item()
        for address, kind in zip(addresses, types, strict=True)
    ]
    try:
        with _turn, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            function[programs, 1, 1](*arguments)
    except BaseException as fault:
        faults.append(fault)
        return 1
    return 0


def _copy(target: int, source: int, size: int) -> int:
    ctypes.memmove(target, source, size)
    return 0


def _taking(count: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)


STAND_INS = {
    "cuLaunchKernel": _taking(11)(_launch),
    "cuMemcpyAsync": _taking(3)(_copy),
    "cuEventRecord": _taking(0)(int),
    "cuEventSynchronize": _taking(0)(int),
}


_shared = np.zeros(1 << 16, np.float32)


def ptx(text: str, _: str, operands: Sequence[Any], dtype: Any, *__: Any) -> Any:
    """Stands in for single instructions. Threads are in step, and shared memory starts at zero."""
    if "ld.global" in text:
        return tl.load(tl.cast(operands[0], tl.pointer_type(dtype)), operands[1], other=0)
    if "st.global" in text:
        tl.store(tl.cast(operands[0], tl.pointer_type(operands[1].dtype)), *operands[1:])
    elif offset := re.search(r"shared.f32 .*\+(\d+)", text):
        words = (operands[0].handle.data + int(offset[1])) // 4
        if text.startswith("ld"):
            found = TensorHandle(_shared[words], dtype)
            return tl.tensor(found, tl.block_type(dtype, operands[0].shape))
        _shared[words] = operands[1].handle.data
    return tl.full([], 0, tl.int32)


def _dot(_: Any, a: Any, b: Any, addend: Any, *__: Any) -> Any:
    """Like tensor cores, and unlike BLAS on some processors, it rounds every row in one way."""
    product = np.einsum("ik,kj->ij", a.data.astype(float), b.data.astype(float))
    return TensorHandle(product.astype(addend.data.dtype) + addend.data, addend.dtype.scalar)


InterpreterBuilder.create_dot = _dot
