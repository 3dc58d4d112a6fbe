"""Arrays that are on a GPU already, from any library that speaks DLPack. None visits the host."""

import sys
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.planner.plan import Plan
from haloband.workers.executor import Ledger
from haloband.workers.gpu.card import NUMPY_TYPES, TORCH_TYPES, card_of
from haloband.workers.gpu.chain import TensorImage, chain
from haloband.workers.gpu.engine import enough_memory
from haloband.workers.results import require_apart
from haloband.workers.threads import Threads


def as_tensor(array: Any, *, written: bool = False) -> torch.Tensor:
    """`array` itself, unless it is read and lies in a way that leaves cannot address."""
    if not isinstance(array, torch.Tensor):
        if written and type(array).__module__.startswith("jax"):
            raise RefusedError("a JAX array cannot be changed: call without out")
        # PyTorch has no negative strides.
        if min(getattr(array, "strides", None) or (0,)) < 0:
            if written:
                raise RefusedError("out runs backwards along an axis: give another array")
            array = array.copy()
        array = torch.from_dlpack(array)
    if array.dtype in NUMPY_TYPES and not (array.is_conj() or array.is_neg()):
        return array
    if written:
        raise RefusedError(
            f"out must be a plain tensor of one of NumPy's types; this is {array.dtype}"
        )
    return array.resolve_conj().resolve_neg() if array.dtype in NUMPY_TYPES else array.float()


def layout(tensor: torch.Tensor | None) -> Hashable:
    """Equal for tensors that the same launches suit."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16, tensor.get_device()


def dtype_of(tensor: torch.Tensor) -> np.dtype[Any]:
    return NUMPY_TYPES[tensor.dtype]


def like(original: Any, result: torch.Tensor) -> Any:
    """`result` as an array of the library that `original` came from."""
    if isinstance(original, torch.Tensor):
        return result
    if hasattr(original, "__array_namespace__"):
        return original.__array_namespace__().from_dlpack(result)
    library = sys.modules[type(original).__module__.partition(".")[0]]
    return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result


class Resident:
    """A plan for tensors of one layout. It queues its work on the current stream, and returns."""

    def __init__(self, plan: Plan, source: torch.Tensor, out: torch.Tensor | None) -> None:
        result = plan.recipe.result
        self._plan, self._device, self._dtype = plan, source.device, TORCH_TYPES[result.dtype]
        self._card = card_of(source.device)
        self._chain = chain(plan, self._card)
        last = source.ndim == len(result.shape) == 4 and source.is_contiguous(
            memory_format=torch.channels_last
        )
        self._format = (
            torch.channels_last if last and not source.is_contiguous() else torch.contiguous_format
        )
        if out is None:
            return
        if out.device != source.device or (out.shape, out.dtype) != (result.shape, self._dtype):
            raise RefusedError(
                f"out is {dtype_of(out)} of shape {tuple(out.shape)} on {out.device}: "
                f"it must be {result.dtype} of shape {result.shape} on {source.device}"
            )
        if any(
            length > 1 and not pitch for length, pitch in zip(out.shape, out.stride(), strict=True)
        ):
            raise RefusedError("out repeats its samples along an axis: give another array")

    def __call__(self, source: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        if out is not None:
            require_apart(_outline(out), _outline(source))
            if out.requires_grad:
                raise RefusedError("out requires grad, which haloband does not give: detach it")
            # Autograd then notices if it had saved the old samples.
            torch.autograd.graph.increment_version(out)
        with self._card.current(), enough_memory(self._card):
            if out is None:
                out = torch.empty(
                    self._plan.shape,
                    dtype=self._dtype,
                    device=self._device,
                    memory_format=self._format,
                )
            if self._chain:
                self._chain(source, out)
            else:
                recipe = self._plan.recipe
                ledger = Ledger(self._plan, TensorImage(recipe.result, out), counts=False)
                Threads().execute(TensorImage(recipe.source, source), ledger)
        return out

    def wait(self) -> None:
        self._card.wait()


def _outline(tensor: torch.Tensor) -> Array:
    """An array with the addresses of `tensor`. Its samples must not be touched."""
    size = tensor.element_size()
    described = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(pitch * size for pitch in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=described))
