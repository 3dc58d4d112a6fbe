"""Choosing a job's leaves. The GPU's libraries load only when it is used."""

import functools
import importlib.util

from haloband.planner.errors import RefusedError
from haloband.planner.plan import Plan
from haloband.workers.cpu.engine import Processor
from haloband.workers.engine import Leaves


def leaves_for(plan: Plan) -> Leaves:
    if not plan.recipe.device.gpu:
        return Processor()
    require_gpu()
    from haloband.workers.gpu.card import card_of
    from haloband.workers.gpu.engine import CardLeaves

    return CardLeaves(plan, card_of())


@functools.cache
def gpus() -> list[str]:
    """The names of this machine's GPUs; none without the extra."""
    if not _has_extra():
        return []
    from haloband.workers.gpu.card import names

    return names()


def require_gpu() -> None:
    if gpus():
        return
    if not _has_extra():
        raise RefusedError("device cuda needs PyTorch and Triton: pip install 'haloband[gpu]'")
    raise RefusedError(
        "device cuda finds no NVIDIA GPU: check the driver, CUDA_VISIBLE_DEVICES "
        "and that PyTorch is built for CUDA, or set device to cpu"
    )


def _has_extra() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "triton")))
