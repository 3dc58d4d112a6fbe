"""From steps and a source to a job's plans: one for the result, and one for each overview."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from haloband.planner.devices import device_for
from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.planner.plan import Plan
from haloband.planner.recipe import Recipe, make_recipe
from haloband.planner.steps.base import Step
from haloband.planner.steps.filters import Filter
from haloband.planner.steps.implied import Crop, Halve, UnderAlpha
from haloband.workers.executor import Executor
from haloband.workers.executors import plan_for
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.overviews import level_source
from haloband.workers.formats.places import Place
from haloband.workers.formats.source import StoredSource
from haloband.workers.formats.table import FORMATS
from haloband.workers.formats.target import FileTarget, Request
from haloband.workers.recent import Recent
from haloband.workers.resume.key import digest

T = TypeVar("T")

KEPT_PLANS = 64
"""Of one pipeline on one kind of image. They share its packed weights."""
_courses: Recent[Recent[Any]] = Recent(2)


class Pass(NamedTuple):
    """One run of the executor. The first makes the result, and each other an overview."""

    source: StoredSource
    plan: Plan
    target: FileTarget


class Course:
    """Steps on a source.

    The next job on an image of the same kind gets the same plans, and with them the programs and
    packed weights, which take longer to make than a small image takes to filter.
    """

    def __init__(self, source: StoredSource, steps: Sequence[Step], options: Options) -> None:
        self._source, self._steps, self._options = source, steps, options
        self.digest = digest(steps)
        meaning = source.meaning
        # As text, since NaN equals no other NaN.
        kind = repr((source.image, source.own_dtype, meaning.alpha, meaning.premultiplied, options))
        made: Recent[Any] = Recent(KEPT_PLANS)
        # A plan for a GPU would hold on to memory there.
        is_kept = options.device == "cpu"
        self._made = _courses.get((self.digest, kind), lambda: made) if is_kept else made

    def result(self, place: Place, name: str) -> tuple[Recipe, FileTarget]:
        """What to compute for a target of format `name`, and that target."""
        source, options = self._source, self._options
        recipe = self._recipe(options.dtype)
        if FORMATS[name].integers_only and options.dtype is None and not recipe.labels:
            if not recipe.keeps_range or source.own_dtype.kind not in "bu":
                raise RefusedError(
                    f"{name.upper()} holds only unsigned integers, which this result may not fit: "
                    "bring it into range with scale and set dtype, or write TIFF"
                )
            recipe = self._recipe("same")
        request = Request(place, name, recipe.result, source.meaning.after(recipe), options)
        return recipe, FORMATS[name].target(request)

    def passes(self, recipe: Recipe, target: FileTarget, executor: Executor) -> tuple[Pass, ...]:
        def planned(recipe: Recipe, source: StoredSource, options: Options) -> Plan:
            ends = source.storage, target.storage
            where = executor.address, options.workers or executor.capacity(recipe.device)
            return self._once(
                lambda: plan_for(executor, recipe, options, *ends), recipe, ends, where
            )

        plan = planned(recipe, self._source, self._options)
        if len(plan.phases) > 1:
            # Results of earlier phases spill where the record is kept.
            plan = replace(plan, scratch=str(target.staging.record.parent))
        passes = [Pass(self._source, plan, target)]
        for level in range(1, len(target.levels)):
            above = level_source(target.at(level - 1))
            whole = self._options.model_copy(update={"bands": None, "region": None})
            halved = self._halved(recipe, above, target.request.meaning)
            passes.append(Pass(above, planned(halved, above, whole), target.at(level)))
        return tuple(passes)

    def _recipe(self, dtype: str | None) -> Recipe:
        options = self._options.model_copy(update={"dtype": dtype})
        return self._once(lambda: recipe_for(self._source, self._steps, options), dtype)

    def _halved(self, recipe: Recipe, above: StoredSource, meaning: Meaning) -> Recipe:
        step = _under_alpha(
            Halve(labels=recipe.labels or above.image.dtype == bool), meaning, above
        )
        return self._once(
            lambda: make_recipe(above.image, [step], "same", recipe.device),
            recipe,
            above.image.shape,
        )

    def _once(self, make: Callable[[], T], *key: object) -> T:
        made: T = self._made.get(key, make)
        return made


def recipe_for(source: StoredSource, steps: Sequence[Step], options: Options) -> Recipe:
    """`steps` on `source`, with regard for its alpha and its own type, and for a region."""
    image = source.image
    steps = [_under_alpha(s, source.meaning, source) if isinstance(s, Filter) else s for s in steps]
    if options.region:
        steps.append(Crop(region=options.region, size=(image.height, image.width)))
    return make_recipe(image, steps, source.dtype_for(options.dtype), device_for(options))


def _under_alpha(step: Step, meaning: Meaning, source: StoredSource) -> Step:
    if meaning.alpha is None or meaning.premultiplied:
        return step
    opaque = np.iinfo(source.own_dtype).max if source.own_dtype.kind in "iu" else 1
    return UnderAlpha(op=step.op, step=step, alpha=meaning.alpha, opaque=opaque)


def whole_plan(passes: Sequence[Pass]) -> Plan:
    """The result's plan, with the memory and time of any overviews counted in."""
    plans = [each.plan for each in passes]
    peak = max(plan.peak_memory for plan in plans)
    return replace(plans[0], peak_memory=peak, seconds=sum(plan.seconds for plan in plans))
