"""Numba's compiler, without the work that kernels do not need. That work would be most of a first call's time.

A kernel counts no references, so it cannot return an array, and makes one only as `stand_ins` allows. It has
no closures, comprehensions, array expressions or `raise`, and passes a helper all of its arguments by position.
"""

import gc
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, ClassVar

from llvmlite import binding
from llvmlite import ir as llvm
from numba.core import cgutils, codegen, compiler, errors, ir, ir_utils, lowering, typed_passes, types, untyped_passes
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.registry import cpu_target
from numba.core.rewrites.static_getitem import RewriteConstGetitems
from numba.core.runtime import rtsys

from gpukde.backend.cpu import stand_ins
from gpukde.backend.cpu.lowering import INT32, INT64, Vector

_OPTIONS = {"nopython": True, "_nrt": False, "forceinline": True, "error_model": "numpy", "debug": False}


class _Kernel(codegen.JITCodeLibrary):
    """The code of a kernel and its helpers, optimised once. Numba would run three pipelines on each of them."""

    def add_linking_library(self, library: Any) -> None:
        # That one counts references.
        if library is not rtsys.library:
            super().add_linking_library(library)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        if hasattr(self.codegen, "_mpm_full"):
            # Before Numba 0.62.
            self.codegen._mpm_full.run(self._final_module)
        else:
            builder = binding.create_pass_builder(self.codegen._tm, binding.PipelineTuningOptions(3))
            builder.getModulePassManager().run(self._final_module, builder)


class _Helper(_Kernel):
    """Code that is only ever copied into kernels."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Typing:
    """Numba's typing context, with a memory. Without one, it tries dozens of templates for every `+`."""

    _calls: ClassVar[dict[tuple, Any]] = {}

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, keywords: dict) -> Any:
        key = function, *args, *keywords.items()
        if self._calls.get(key) is None:
            self._calls[key] = self._context.resolve_function_type(function, args, keywords)
        return self._calls[key]


@register_pass(mutates_CFG=False, analysis_only=False)
class _Rewrite(FunctionPass):
    """Puts in the stand-ins, and marks constant indices, which the typing of tuples needs."""

    _name = "gpukde_rewrite"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        known: dict[str, Any] = {}
        blocks, constant_indices = state.func_ir.blocks, RewriteConstGetitems(state)
        for label, block in blocks.items():
            for line in block.find_insts(ir.Assign):
                value, found = line.value, None
                if isinstance(value, ir.Global):
                    found = known[line.target.name] = value.value
                elif isinstance(value, ir.Expr) and value.op == "getattr":
                    found = getattr(known.get(value.value.name), value.attr, None)
                if callable(found) and found in stand_ins.TABLE:
                    line.value = ir.Global("stand_in", stand_ins.TABLE[found], line.loc)
            if constant_indices.match(state.func_ir, block, None, None):
                blocks[label] = constant_indices.apply()
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        return True


class _Lower(lowering.Lower):
    """Shorter ways to LLVM code for the commonest lines. The others take Numba's."""

    def init(self) -> None:
        lines = [line for block in self.blocks.values() for line in block.find_insts(ir.Assign)]
        self._assignments, self._values = Counter(line.target.name for line in lines), dict[str, Any]()

    def getvar(self, name: str) -> Any:
        if name not in self.varmap:
            with self.builder.goto_entry_block():
                self.varmap[name] = self.builder.alloca(self.context.get_value_type(self.typeof(name)))
        return self.varmap[name]

    def loadvar(self, name: str) -> Any:
        return self._values[name] if name in self._values else self.builder.load(self.getvar(name))

    def storevar(self, value: Any, name: str, argidx: Any = None) -> None:
        # After ReconstructSSA, a variable that is set once is set on every path to its uses, so it needs no memory.
        if self._assignments[name] == 1 and name not in self.varmap:
            self._values[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def _load(self, variable: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind)

    def _element(self, array: Any, index: Any) -> Any:
        """The address of `array[index]`, if that is one number in a plain array."""
        kind, kinds, builder = self.typeof(array.name), self.typeof(index.name), self.builder
        kinds = list(kinds) if isinstance(kinds, types.BaseTuple) else [kinds]
        is_plain = isinstance(kind, types.Array) and kind.layout == "C" and isinstance(kind.dtype, types.Number)
        if not is_plain or len(kinds) != kind.ndim or not all(isinstance(each, types.Integer) for each in kinds):
            return None
        model, value, places = self.context.data_model_manager[kind], self.loadvar(array.name), self.loadvar(index.name)
        places = [places] if isinstance(places.type, llvm.IntType) else cgutils.unpack_tuple(builder, places, kind.ndim)
        for axis, each in enumerate(kinds):
            length = builder.extract_value(value, [model.get_field_position("shape"), axis])
            place = self.context.cast(builder, places[axis], each, types.intp)
            if each.signed:
                place = builder.select(builder.icmp_signed("<", place, INT64(0)), builder.add(place, length), place)
            places[axis] = builder.add(builder.mul(places[axis - 1], length), place) if axis else place
        return builder.gep(model.get(builder, value, "data"), places[-1:])

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if (address := self._element(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        return self.builder.store(self._load(value, signature.args[0].dtype), address)

    def lower_getitem(self, result: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (address := self._element(array, index)) is None:
            return super().lower_getitem(result, expression, array, index, signature)
        return self.context.cast(self.builder, self.builder.load(address), signature.return_type, result)

    def lower_binop(self, result: Any, expression: Any, operator: Any) -> Any:
        signature = self.fndesc.calltypes[expression]
        if not all(isinstance(kind, types.Number | Vector) for kind in signature.args):
            return super().lower_binop(result, expression, operator)
        args = list(map(self._load, (expression.lhs, expression.rhs), signature.args))
        value = self.context.get_function(operator, signature)(self.builder, args)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_expr(self, result: Any, expression: Any) -> Any:
        if expression.op not in ("pair_first", "pair_second"):
            return super().lower_expr(result, expression)
        pair, index = expression.value.name, int(expression.op == "pair_second")
        kind = self.typeof(pair).second_type if index else self.typeof(pair).first_type
        return self.context.cast(self.builder, self.builder.extract_value(self.loadvar(pair), index), kind, result)

    def lower_block(self, block: Any) -> None:
        label, is_kernel = next(key for key in self.blocks if self.blocks[key] is block), not self.flags.no_compile
        if is_kernel and label == self.firstblk:
            stand_ins.allow_arrays(self.builder)
        for line in block.body:
            self.loc = line.loc
            if isinstance(line, ir.Assign):
                self.storevar(self.lower_assign(self.typeof(line.target.name), line), line.target.name)
                continue
            if is_kernel and isinstance(line, ir.Return):
                stand_ins.free_arrays(self.builder)
            self.lower_inst(line)
        if any(target <= label for target in block.terminator.get_targets()):
            self._keep_loop_short()

    def _keep_loop_short(self) -> None:
        """Tell LLVM not to make copies of the body of the loop that ends here, unless it knows the loop's length."""
        hints = ["llvm.loop.unroll.runtime.disable"], ["llvm.loop.interleave.count", INT32(1)]
        nodes = list(map(self.module.add_metadata, hints))
        loop = llvm.MDValue(self.module, [], str(len(self.module.metadata)))
        loop.operands = loop, *nodes
        self.builder.block.terminator.set_metadata("llvm.loop", loop)

    def create_cpython_wrapper(self, release_gil: bool = True) -> None:
        """The dispatcher has checked the arguments' types, so they are read without Numba's tests and clean-ups."""
        context, kernel, module = self.context, self.fndesc, self.context.create_module("wrapper")
        python = context.get_argument_type(types.pyobject)
        wrapper = llvm.Function(module, llvm.FunctionType(python, [python] * 3), kernel.llvm_cpython_wrapper_name)
        builder = llvm.IRBuilder(wrapper.append_basic_block())
        api = context.get_python_api(builder)

        def read(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, read_items(kind, value))
            if isinstance(kind, types.Array):
                array = cgutils.alloca_once(builder, context.get_value_type(kind))
                api.numba_array_adaptor(value, builder.bitcast(array, api.voidptr))
                return builder.load(array)
            return api.long_as_longlong(value) if kind == types.int64 else api.to_native_value(kind, value).value

        def read_items(kinds: Any, values: Any) -> list[Any]:
            return [read(kind, api.tuple_getitem(values, k)) for k, kind in enumerate(kinds)]

        args, thread = read_items(kernel.argtypes, wrapper.args[1]), api.save_thread()
        status, result = context.call_internal_no_propagate(builder, kernel, kernel.restype(*kernel.argtypes), args)
        api.restore_thread(thread)
        with cgutils.if_unlikely(builder, status.is_error):
            # Kernels raise nothing of their own.
            api.err_set_string("PyExc_MemoryError", "a kernel could not make one of its arrays")
            builder.ret(api.get_null_object())
        builder.ret(api.from_native_return(kernel.restype, result, None))
        self.library.add_ir_module(module)
        # The kernel is then compiled only inside its wrapper.
        self.library.get_function(kernel.mangled_name).linkage = "internal"


@register_pass(mutates_CFG=False, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name, lowering_class = "gpukde_lowering", _Lower


_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.DeadBranchPrune,
    _Rewrite,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    _Lowering,
    typed_passes.NoPythonBackend,
)


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        state, passes = self.state, PassManager("kernel")
        library = _Helper if state.flags.no_compile else _Kernel
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        state.typingctx = _Typing(state.typingctx)
        for step in _PASSES:
            passes.add_pass(step)
        passes.finalize()
        return [passes]


def _compile(function: Callable[..., Any], kinds: tuple, is_helper: bool, fastmath: Any = False) -> Any:
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), {**_OPTIONS, "fastmath": fastmath})
    flags.no_compile, flags.no_cpython_wrapper, flags.no_cfunc_wrapper = is_helper, is_helper, True
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, pipeline_class=_Compiler)


def compile_helper(function: Callable[..., Any], kinds: tuple, fastmath: Any) -> tuple[Any, Callable[..., Any]]:
    """The signature and code of an intrinsic that calls `function`."""
    helper = _compile(function, kinds, True, fastmath)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, signature, args)

    return helper.signature, code


def compile_kernel(function: Callable[..., Any], kinds: tuple, _: Any) -> Any:
    """Compile for a dispatcher, which holds Numba's lock."""
    context, collecting = cpu_target.target_context, gc.isenabled()
    # Collections would take a tenth of the time.
    gc.disable()
    # Numba would first import all that it can translate, such as text and SciPy's linear algebra.
    context.load_additional_registries = lambda: list(map(context.install_registry, context._registries))
    try:
        with suppress(errors.TypingError, NotImplementedError, ImportError):
            rtsys.initialize(context)
            for name in "builtins", "iterators", "numbers", "rangeobj", "slicing", "tupleobj":
                import_module(f"numba.cpython.{name}")
            for name in "cpython.mathimpl", "np.npyimpl":
                context.install_registry(import_module(f"numba.{name}").registry)
            return _compile(function, kinds, False)
    finally:
        del context.load_additional_registries
        if collecting:
            gc.enable()
    # This Numba keeps something that the kernel needs in another module.
    return _compile(function, kinds, False)
