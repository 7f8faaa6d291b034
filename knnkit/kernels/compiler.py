"""Numba's compiler without the work that kernels do not need, which shortens the first run.

By default Numba optimizes each function alone, optimizes it twice more with its callees, and generates
machine code for it, even if it is only ever inlined. Here a kernel is optimized once, with all its callees.
"""

from llvmlite import binding, ir
from numba import _dynfunc
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager, register_pass

# These passes serve array expressions, comprehensions and nested functions, which kernels do not use.
_UNUSED_PASSES = (typed_passes.NopythonRewrites, untyped_passes.InlineClosureLikes)


class _KernelLibrary(JITCodeLibrary):
    def add_ir_module(self, module: ir.Module) -> None:
        if module.name == "wrapper":  # It only converts the Python arguments, so it needs no optimization.
            for function in module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _InlinedLibrary(_KernelLibrary):
    """Holds unoptimized LLVM IR for kernels to link, and no machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "knnkit_lowering"

    def run_pass(self, state: compiler.StateDict) -> bool:
        is_inlined = state.flags.no_cpython_wrapper
        library_class = _InlinedLibrary if is_inlined else _KernelLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        state.flags.no_compile = is_inlined
        super().run_pass(state)
        if is_inlined:
            # The dispatcher identifies an overload by its entry point, so create one with a null address.
            module = state.cr.fndesc.lookup_module()
            entry_point = _dynfunc.make_function(module, state.func_id.func_name, "", 0, state.cr.env, ())
            state.targetctx.insert_user_function(entry_point, state.cr.fndesc, [state.library])
            state.cr = state.cr._replace(cfunc=entry_point)
        return True


class KernelCompiler(compiler.Compiler):
    """The `pipeline_class` of every kernel and inlined function."""

    def define_pipelines(self) -> list[PassManager]:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [
            (_Lowering if compiler_pass is typed_passes.NativeLowering else compiler_pass, description)
            for compiler_pass, description in pipeline.passes
            if compiler_pass not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]
