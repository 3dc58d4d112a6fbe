"""What a resumed job has left to do, in every phase."""

from collections import defaultdict

from haloband.planner.bands import Strip
from haloband.planner.image import Box
from haloband.planner.plan import Plan
from haloband.workers.boxes import edges_of, joined, meeting
from haloband.workers.resume.kept import Kept
from haloband.workers.statistics import Statistics


def remaining(plan: Plan, kept: Kept, statistics: Statistics) -> set[Strip]:
    """Unwritten strips, those of unknown statistics, and the earlier strips that they read."""
    phases = {phase.stage: phase for phase in plan.phases}
    left: set[Strip] = set()
    read: dict[int, list[Box]] = defaultdict(list)
    for number, stage in reversed(list(enumerate(plan.stages))):
        boxes = read[number]
        if phase := phases.get(number):
            strips = plan.all_strips(phase)
            if stage is plan.stages[-1]:
                wanted = [strip for strip in strips if kept.clipped(strip.box) is None]
            elif stage.statistic:
                known = {frame for each, frame in statistics if each == number}
                wanted = [s for s in strips if not known.issuperset(range(*s.box.frames))]
            else:
                edges = edges_of(joined(boxes))
                wanted = [strip for strip in strips if meeting(edges, strip.box)]
            left.update(wanted)
            boxes = [strip.box for strip in wanted]
        inputs = {node for node in stage.inputs if plan.origins.get(node, -1) >= 0}
        for box in joined(boxes) if inputs else ():
            for node, rows, columns in stage.windows(box.rows, box.columns):
                if node in inputs:
                    read[plan.origins[node]] += [Box(box.frames, span, columns) for span in rows]
    return left
