"""Pipelines: steps validated once, and run on any number of images."""

import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from haloband.planner.devices import device_for
from haloband.planner.errors import RefusedError
from haloband.planner.image import ON_CARD, Array, Image, infer_axes, is_on_card
from haloband.planner.options import Options, parse_options
from haloband.planner.plan import Plan
from haloband.planner.planning import make_plan
from haloband.planner.recipe import make_recipe
from haloband.planner.steps import StepLike, parse_pipeline, parse_steps
from haloband.planner.steps.base import Step, network_channels
from haloband.workers.devices import require_gpu
from haloband.workers.executor import Executor, Ledger
from haloband.workers.executors import array_storage, executor_for, plan_for
from haloband.workers.formats.arrays import ArrayImage
from haloband.workers.formats.protocol import Source
from haloband.workers.recent import Recent
from haloband.workers.replay import Replay, replay_of
from haloband.workers.results import blank, require_apart

Nodata = float | Literal["none"] | None


class Pipeline:
    """Steps that run one after another, in one pass over memory.

    Each step is a mapping such as `{"op": "gaussian", "sigma": 2}`, or text such as
    `"gaussian:sigma=2"`. Kernels and weights are copied or read from their files now.
    """

    def __init__(self, steps: Sequence[StepLike]) -> None:
        self.steps: tuple[Step, ...] = _loaded(parse_steps(steps), Path())
        self._planar = False
        self._plans: Recent[Plan] = Recent(16)
        self._replays: Recent[Replay | None] = Recent(16)
        self._residents: Recent[Any] = Recent(16)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """An ONNX model, or a pipeline file. The files that it names are found beside it."""
        file = Path(path)
        if file.suffix.lower() == ".onnx":
            return cls([{"op": "onnx", "model": file}])
        try:
            document = json.loads(file.read_bytes())
        except OSError as error:
            raise RefusedError(f"cannot read {str(file)!r}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise RefusedError(f"{str(file)!r} is not JSON: {error}") from None
        return cls(_loaded(parse_pipeline(document), file.parent))

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.steps,)

    def __repr__(self) -> str:
        return f"<Pipeline: {', '.join(step.op for step in self.steps)}>"

    def __call__(
        self,
        array: ArrayLike,
        *,
        axes: str | None = None,
        dtype: DTypeLike | None = None,
        out: Array | None = None,
        nodata: Nodata = None,
        cluster: str | None = None,
        workers: int | None = None,
        bands: int | None = None,
        memory: int | str | None = None,
        device: str = "cpu",
        precision: str = "float32",
        device_memory: int | str | None = None,
    ) -> Array:
        """Runs the steps on an array, which is never changed.

        An array on a GPU gives one of its own library, on that GPU.
        """
        rest = (nodata, cluster, workers, bands, memory, device, precision, device_memory)
        if is_on_card(array):
            return self._on_card(array, out, (axes, dtype, *rest))
        pixels = array if type(array) is np.ndarray else _as_numpy(array)
        if isinstance(out, np.ndarray) and dtype is None:
            dtype = out.dtype
        values, executor = (axes, dtype, *rest), executor_for(cluster)
        if pixels is None:
            source, plan, behind = self._foreign(array, _options(values), executor)
            out = _result(out, plan.recipe.result, behind)
        else:
            key = (pixels.shape, pixels.dtype, values)
            plan = self._plans.get(key, lambda: self._plan(pixels, _options(values), executor))
            out = _result(out, plan.recipe.result, pixels)
            if not executor.address and (replay := replay_of(plan, pixels, out, self._replays)):
                replay.run(pixels, out)
                return out
            source = ArrayImage(plan.recipe.source, pixels)
        executor.execute(source, Ledger(plan, ArrayImage(plan.recipe.result, out), counts=False))
        return out

    def plan(self, array: ArrayLike, options: Options) -> Plan:
        """What `haloband.plan` gives for an array."""
        if is_on_card(array):
            return self._card_plan(_card_arrays(options).as_tensor(array), options)
        pixels, executor = _as_numpy(array), executor_for(options.cluster)
        if pixels is None:
            return self._foreign(array, options, executor)[1]
        return self._plan(pixels, options, executor)

    def _on_card(self, array: Any, out: Any, values: tuple[Any, ...]) -> Array:
        arrays = sys.modules.get(_CARD_ARRAYS) or _card_arrays(_options(values))
        if out is not None and not is_on_card(out):
            raise RefusedError("the input is on a GPU and out is not: give an array on that GPU")
        source = arrays.as_tensor(array)
        target = None if out is None else arrays.as_tensor(out, written=True)

        def make() -> Any:
            options = _options(values)
            if target is not None and options.dtype is None:
                options = options.model_copy(update={"dtype": arrays.dtype_of(target).name})
            return arrays.Resident(self._card_plan(source, options), source, target)

        resident = self._residents.get((arrays.layout(source), arrays.layout(target), values), make)
        result = resident(source, target)
        if source is not array or target is not out:
            # Another library may use or free its array on a stream that PyTorch does not know.
            resident.wait()
        made: Array = arrays.like(array, result) if out is None else out
        return made

    def _card_plan(self, tensor: Any, options: Options) -> Plan:
        image = self._image(tuple(tensor.shape), _card_arrays(options).dtype_of(tensor), options)
        recipe = make_recipe(image, self.steps, options.dtype, device_for(options))
        return make_plan(recipe, options, ON_CARD, ON_CARD, 1)

    def _foreign(
        self, array: Any, options: Options, executor: Executor
    ) -> tuple[Source, Plan, Array]:
        """A source and a plan for an array that is not NumPy's, and the memory behind it."""
        from haloband.workers.formats.foreign import array_source, backing

        source = array_source(array, options, network_channels(self.steps), planar=self._planar)
        device = device_for(options)
        recipe = make_recipe(source.image, self.steps, source.dtype_for(options.dtype), device)
        plan = plan_for(executor, recipe, options, source.storage, array_storage(executor))
        return source, plan, backing(array)

    def _plan(self, pixels: Array, options: Options, executor: Executor) -> Plan:
        image, device = self._image(pixels.shape, pixels.dtype, options), device_for(options)
        recipe, held = (
            make_recipe(image, self.steps, options.dtype, device),
            array_storage(executor),
        )
        return plan_for(executor, recipe, options, held, held)

    def _image(self, shape: tuple[int, ...], dtype: np.dtype[Any], options: Options) -> Image:
        axes = options.axes or infer_axes(shape, network_channels(self.steps), planar=self._planar)
        return Image(shape, axes, dtype, None if options.nodata == "none" else options.nodata)


class Layer(Pipeline):
    """A pipeline whose arrays have their channels first, as in PyTorch."""

    def __init__(self, steps: Sequence[StepLike]) -> None:
        super().__init__(steps)
        self._planar = True


_OPTIONS = (
    "axes",
    "dtype",
    "nodata",
    "cluster",
    "workers",
    "bands",
    "memory",
    "device",
    "precision",
    "device_memory",
)
_CARD_ARRAYS = "haloband.workers.gpu.arrays"


def _options(values: Sequence[Any]) -> Options:
    return parse_options(dict(zip(_OPTIONS, values, strict=True)))


def _card_arrays(options: Options) -> Any:
    """The module for arrays on a GPU, once `options` are seen to suit one."""
    if options.device != "cuda":
        raise RefusedError("the array is on a GPU: set device to cuda, or move it to main memory")
    if options.cluster:
        raise RefusedError("an array on a GPU is computed where it is: leave cluster out")
    require_gpu()
    return importlib.import_module(_CARD_ARRAYS)


def _as_numpy(array: Any) -> Array | None:
    from haloband.workers.formats.foreign import as_numpy

    return as_numpy(array)


def _loaded(steps: Sequence[Step], folder: Path) -> tuple[Step, ...]:
    def load(name: str) -> Array:
        from haloband.workers.formats.kernels import load_array

        return load_array(name)

    def located(step: Step) -> Step:
        paths = {name: str(folder / file) for name, file in step.files().items()}
        return step.model_copy(update=paths) if paths else step

    return tuple(located(step).loaded(load) for step in steps)


def _result(out: Array | None, result: Image, pixels: Array) -> Array:
    """A new array, or `out` once it is seen to suit."""
    if out is None:
        return blank(result)
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise RefusedError("out must be a NumPy array that can be written to")
    if out.shape != result.shape or out.dtype.newbyteorder("=") != result.dtype:
        raise RefusedError(
            f"out is {out.dtype} of shape {out.shape}: "
            f"it must be {result.dtype} of shape {result.shape}"
        )
    require_apart(out, pixels)
    return out
