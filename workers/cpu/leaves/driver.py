"""Runs a program over a strip: frame by frame, plane by plane, block by block, step by step.

A stage that must mind missing samples has a second, quick program that takes no notice of them
and only watches for their effects. The driver runs that wherever it can; the bits are the same.
"""

from typing import Any

from numba.extending import register_jitable

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import (
    Leaf,
    call_at,
    call_leaf,
    header_at,
    integers_at,
    record_at,
    tile,
)
from haloband.workers.cpu.unit import Unit

program_at, entry_at, slot_at = (record_at(kind) for kind in (abi.PROGRAM, abi.ENTRY, abi.SLOT))
CALL, ENTRY, SLOT, HEADER = (k.itemsize for k in (abi.CALL, abi.ENTRY, abi.SLOT, abi.HEADER))


def build(unit: Unit, variant: Variant) -> Leaf:
    invoke = tile(unit, variant.dtype, call_leaf)
    drain = tile(unit, variant.dtype, lambda emit, _: emit.drain())

    @register_jitable(inline="always")  # type: ignore[untyped-decorator]
    def fill_tables(program: Any, arena: int, frame: int, plane: int) -> None:
        tables = integers_at(arena + program.tables)
        for index in range(program.entry_count):
            entry = entry_at(program.entries + index * ENTRY)
            slot = slot_at(arena + HEADER + entry.slot * SLOT)
            start = slot.address + frame * slot.frame_pitch + plane * slot.plane_pitch
            tables[index] = start + entry.row * slot.row_pitch

    def run(careful: int, arena: int, quick: int, frames: int) -> None:
        header, main = header_at(arena), program_at(careful)
        for sheet in range(frames * main.planes):
            header.plane = sheet % main.planes
            for which in range(2 if quick else 1):
                program = program_at(quick if which else careful)
                fill_tables(program, arena, sheet // main.planes, header.plane)
            for block in range(main.blocks):
                # Steps count down to the end, which both programs reach together.
                current = quick if quick else careful
                left, entering, calm = main.steps, False, 0
                while left > 0:
                    program, clipped = program_at(current), header.clipped
                    header.holes = 0
                    # A program that takes over first replays the steps that fill its rings.
                    for back in range(program.patience if entering else 0, -1, -1):
                        step = program.steps - left - back
                        for index in range(program.length if step >= 0 else 0):
                            at = program.calls + (block * program.length + index) * CALL
                            call = call_at(at)
                            fronts = integers_at(call.fronts)
                            top, bottom = fronts[step], fronts[step + 1]
                            if top < bottom and call.left < call.right and back <= call.lead:
                                invoke(call.function, at, arena, top, bottom)
                    entering = False
                    if current == quick and header.holes:
                        current, entering, calm, header.clipped = careful, True, 0, clipped
                        continue
                    left -= 1
                    calm = 0 if header.holes else calm + 1
                    if quick and current == careful and calm > 2 * main.patience:
                        current, entering = quick, True
        drain(arena)

    return run
