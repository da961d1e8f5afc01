"""Numba's own pipeline, without some work that kernels do not need. That work would be a quarter of a first call.

Each step here only skips work, through a hook. A Numba that no longer calls the hook compiles as usual, more slowly.
"""

import gc
from functools import partial
from typing import Any, ClassVar

from numba import types
from numba.core.compiler import Compiler

# These passes serve closures, comprehensions and array expressions.
_NEEDLESS_PASSES = ("inline_closure_likes", "nopython_rewrites")


class _Typing:
    """Numba's typing context, with a memory. Without one, it tries dozens of templates for every `+`."""

    _calls: ClassVar[dict[tuple, Any]] = {}

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, keywords: dict) -> Any:
        if isinstance(function, types.Dispatcher):
            # Or a helper would be compiled again for each constant that it is given.
            args = tuple(map(types.unliteral, args))
        key = function, *args, *keywords.items()
        if self._calls.get(key) is None:
            self._calls[key] = self._context.resolve_function_type(function, args, keywords)
        return self._calls[key]


def _mark_helper(library: Any) -> None:
    """A helper is always inlined, so it needs no optimising, and no machine code of its own."""
    for function in library.get_defined_functions():
        if function.linkage.name == "external":
            function.linkage = "available_externally"


class Pipeline(Compiler):
    def define_pipelines(self) -> list[Any]:
        state, pipelines = self.state, super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes[:] = [step for step in pipeline.passes if step[0].name() not in _NEEDLESS_PASSES]
        state.typingctx = _Typing(state.typingctx)
        state.library = library = state.targetctx.codegen().create_library(state.func_id.func_qualname)
        library.enable_object_caching()
        # Numba optimises each function, then each helper, and then the kernel with its helpers. The last is enough.
        library._optimize_functions = lambda module: None
        if state.flags.forceinline:
            library._optimize_final_module = partial(_mark_helper, library)
        return pipelines

    def compile_extra(self, *args: Any) -> Any:
        """Compile without collecting garbage meanwhile."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(*args)
        finally:
            if collecting:
                gc.enable()
