"""Machine code for leaves, kept on disk so that a warm start needs no compiler.

A file's name is a hash of the generators' sources, the compiler's version, the vector unit and the
variant, so it cannot be stale. It starts with a hash of its contents, so damage is noticed.
"""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from haloband.planner import boxes, ops
from haloband.planner.layers import statistics, winograd
from haloband.workers.caches import folder
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.unit import Unit, host_unit

LEAF = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)

_lock = threading.Lock()
_addresses: dict[Variant, int] = {}


def leaf_address(variant: Variant) -> int:
    """Where the variant's code is in this process, loading or compiling it if need be."""
    with _lock:
        if variant not in _addresses:
            name = symbol(variant, host_unit())
            _engine().add_object_file(llvm.ObjectFileRef.from_data(_machine_code(variant, name)))
            _engine().finalize_object()
            _addresses[variant] = _engine().get_function_address(name)
        return _addresses[variant]


@functools.cache
def leaf_function(variant: Variant) -> Callable[[int, int, int, int], None]:
    """The variant's code, for Python to call. It runs without the interpreter's lock."""
    return LEAF(leaf_address(variant))


def symbol(variant: Variant, unit: Unit) -> str:
    key = hashlib.sha256(repr((_sources(), llvmlite.__version__, unit, variant)).encode())
    return f"{variant.leaf}_{key.hexdigest()[:32]}"


def target_machine(unit: Unit) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(unit.triple)
    return target.create_target_machine(unit.cpu, unit.features, opt=2, jit=True)


@functools.cache
def _sources() -> str:
    here = Path(__file__).parent
    files = [
        here / "abi.py",
        here / "compiler.py",
        *(here.parent / f"{name}.py" for name in ("butterflies", "functions", "operand")),
        *(Path(inspect.getfile(module)) for module in (boxes, ops, statistics, winograd)),
        *sorted((here / "leaves").glob("*.py")),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host_unit()))


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None


def _machine_code(variant: Variant, name: str) -> bytes:
    path = folder("leaves") / name
    if code := _read(path):
        return code
    from filelock import FileLock

    from haloband.workers.cpu.compiler import compile_leaf

    # Processes on one node share one compile.
    with FileLock(path.with_suffix(".lock")):
        if code := _read(path):
            return code
        code = compile_leaf(variant, target_machine(host_unit()), host_unit(), name)
        # A reader takes a partial file for a missing one, so a full disk costs only time.
        with contextlib.suppress(OSError):
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code
