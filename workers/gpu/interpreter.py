"""Running leaves under Triton's interpreter, with no GPU."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_turn = threading.Lock()


def interpret(launch: Callable[..., None], arguments: Sequence[Any]) -> None:
    with _turn, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        launch(*arguments)


def _dot(_: Any, a: Any, b: Any, addend: Any, *__: Any) -> Any:
    """Like tensor cores, and unlike BLAS on some processors, it rounds every row in one way."""
    product = np.einsum("ik,kj->ij", a.data.astype(float), b.data.astype(float))
    return TensorHandle(product.astype(addend.data.dtype) + addend.data, addend.dtype.scalar)


InterpreterBuilder.create_dot = _dot
