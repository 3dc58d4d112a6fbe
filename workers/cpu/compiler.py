"""From a variant to machine code: Numba types and lowers the leaf, and LLVM finishes it.

Numba's own last steps are left out. They serve this processor only, and their cache needs all of
Numba loaded, which costs more than a small job does.
"""

import importlib

import llvmlite.binding as llvm
from numba import types
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.unit import Unit

# Numba's functions return a status, and their result through a pointer. One that was inlined here
# would be optimised a second time.
ENTRY = """
declare i32 @"{inner}"(ptr, ptr, i64, i64, i64, i64)

define void @"{name}"(i64 %a, i64 %b, i64 %c, i64 %d) nounwind "min-legal-vector-width"="512" {{
  %result = alloca ptr
  %error = alloca ptr
  %status = call i32 @"{inner}"(ptr %result, ptr %error, i64 %a, i64 %b, i64 %c, i64 %d) noinline
  ret void
}}
"""


class _Unoptimised(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        """LLVM's own pipeline begins with the same passes."""


def compile_leaf(variant: Variant, machine: llvm.TargetMachine, unit: Unit, name: str) -> bytes:
    """An object file that defines `name` and needs no other symbol."""
    generator = importlib.import_module(f"haloband.workers.cpu.leaves.{variant.leaf}")
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    target = registry.cpu_target
    with global_compiler_lock:
        result = compiler.compile_extra(
            target.typing_context,
            target.target_context,
            generator.build(unit, variant),
            args=(types.int64,) * 4,
            return_type=types.none,
            flags=flags,
            locals={},
            library=_Unoptimised(target.target_context.codegen(), name),
        )
        module = llvm.parse_assembly(ENTRY.format(name=name, inner=result.fndesc.llvm_func_name))
        module.link_in(result.library._final_module, preserve=True)
        for library in dict.fromkeys(result.library._linking_libraries):
            module.link_in(library._get_module_for_linking(), preserve=True)
        module.triple, module.data_layout = unit.triple, str(machine.target_data)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != name:
                value.linkage = "internal"
        # Tiles are vectorised and unrolled as they are generated.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))
