"""Memory, launches and errors on one GPU and stream."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.cuda.runtime import DeviceBuffer, Launcher, Parameter, Runtime
from gpukde.backend.cuda.source import BLOCK, Program, source
from gpukde.backend.protocol import BackendError
from gpukde.backend.records import DeviceView

_ARRAYS = Program("arrays.cu")
_TYPES = {"double": "f8", "float": "f4", "i64": "i8", "int": "i4", "unsigned char": "u1"}
# Warps that give a multiprocessor several full loads, so that little of it idles at the end of a launch.
WARPS_PER_PROCESSOR = 128
# Float32 instructions for each multiprocessor in one launch: about 50 ms. A display's watchdog ends one after 2 s.
LAUNCH_WORK = 1e10


def parameters_of(program: Program, name: str) -> list[Parameter]:
    """The types in a kernel's C++ declaration."""
    declaration = re.search(rf"KERNEL {name}\((.*?)\)", source(program), re.DOTALL)
    assert declaration is not None, name
    parameters = []
    for text in declaration[1].split(","):
        *kind, _ = re.sub(r"\b(const|__restrict__)\b|\*", " ", text).split()
        spelled = str(dict(program.macros).get(kind[0], " ".join(kind)))
        parameters.append(Parameter(np.dtype(_TYPES[spelled]), "*" in text))
    return parameters


@functools.cache
def _compiled(runtime: Runtime, program: Program, name: str) -> tuple[Launcher, list[Parameter]]:
    parameters = parameters_of(program, name)
    try:
        return runtime.compile(source(program), name, parameters), parameters
    except MemoryError:
        raise
    except Exception as error:
        raise BackendError(
            f"the {runtime.name} back end cannot compile its kernels: {type(error).__name__}: {error}\n"
            f"If its packages are for another version of CUDA, uninstall them and {registry.install_hint(runtime.name)}"
        ) from error


def _argument(value: Any, parameter: Parameter) -> int | float:
    """Neither package checks arguments against C++, and a mismatch would corrupt memory."""
    if parameter.is_pointer:
        if value is None:
            return 0
        if isinstance(value, DeviceBuffer) and value.dtype == parameter.dtype:
            return value.pointer if value.size else 0
    elif parameter.dtype.kind == "f":
        return float(value)
    else:
        return int(operator.index(value))
    raise TypeError(f"{value!r} cannot be passed to a kernel as {parameter}")


class Device:
    """Works on the stream of the first of `views` that is on this GPU, after waiting for those of the others."""

    def __init__(self, runtime: Runtime, views: Sequence[DeviceView]) -> None:
        self.runtime, self.name, self.description = runtime, runtime.name, runtime.description
        self.device, self.total_memory, self.room = runtime.device, runtime.total_memory, 0
        self.float64_cost, self.warps = runtime.float64_ratio / 2, WARPS_PER_PROCESSOR * runtime.processors
        # The instructions of one launch, in each precision.
        self.float32_work = LAUNCH_WORK * runtime.processors
        self.float64_work = self.float32_work / runtime.float64_ratio
        near = (view for view in views if view.device in (None, runtime.device))
        self._streams = [view.stream for view in near if view.stream is not None]
        self._stream, self._held = 0, dict[int, object]()
        # Whether work was queued since the last wait, and whether arrays were handed out, whose work is not seen here.
        self._busy = self._lent = False

    @property
    def xp(self) -> Any:
        self._lent = True
        return self.runtime.xp

    def _failure(self, error: Exception) -> BackendError:
        return BackendError(f"the {self.name} back end failed: {type(error).__name__}: {error}")

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except MemoryError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    def _queue(self, function: Callable[..., Any], *args: Any) -> None:
        self._busy = True
        self._call(function, *args)

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._stream = self._call(stack.enter_context, self.runtime.activate(next(iter(self._streams), None)))
            if self._stream and self._call(self.runtime.is_capturing, self._stream):
                raise ValueError(
                    "gpukde cannot run during CUDA graph capture, because it plans from the data's values. "
                    "Call it before or after the capture."
                )
            for other in set(self._streams) - {self._stream}:
                self._call(self.runtime.synchronize, other)
            try:
                yield
            except Exception as error:
                # CuPy's own errors, from work on its arrays.
                if type(error).__module__.startswith("cupy") and not isinstance(error, MemoryError):
                    raise self._failure(error) from error
                raise
            finally:
                # After Ctrl-C too, since the caller may go on to free what the queue still writes to.
                self.settle()

    def launch(self, program: Program, name: str, threads: int, *arguments: Any, block: int = BLOCK) -> None:
        """Run at least `threads` threads of a kernel."""
        if threads:
            launcher, parameters = _compiled(self.runtime, program, name)
            values = [_argument(*pair) for pair in zip(arguments, parameters, strict=True)]
            self._queue(launcher, -(-threads // block), block, self._stream, values)

    def collect(self, program: Program, name: str, n: int, *arguments: object) -> DeviceBuffer:
        """The rows that a kernel appends to a list, which it takes with a counter as its last arguments."""
        rows, count = self.empty((n,), np.int32), self.zeros((1,), np.int32)
        self.launch(program, name, n, *arguments, rows, count)
        return rows[: int(self.download(count)[0])]

    def watching_memory(self) -> AbstractContextManager[None]:
        return self.runtime.watching_memory()

    def free_memory(self) -> int:
        return int(self._call(self.runtime.free_memory))

    def release(self, limit: float) -> None:
        self._call(self.runtime.release, limit)

    def settle(self) -> None:
        self.synchronize()
        self._held.clear()
        self._lent = False

    def hold(self, buffers: object) -> None:
        self._held[id(buffers)] = buffers

    def synchronize(self) -> None:
        if self._busy or self._lent:
            self._call(self.runtime.synchronize, self._stream)
            self._busy = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> DeviceBuffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        pointer, owner = self._call(self.runtime.allocate, size, self._stream) if size else (0, None)
        return DeviceBuffer(pointer, shape, dtype, owner)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> DeviceBuffer:
        return self.clear(self.empty(shape, dtype))

    def clear(self, buffer: DeviceBuffer) -> DeviceBuffer:
        if buffer.size:
            self._queue(self.runtime.clear, buffer.pointer, buffer.nbytes, self._stream)
        return buffer

    def _is_here(self, array: Array) -> bool:
        return namespace(array) is self.runtime.xp is not np and array.device.id == self.device

    def array(self, values: DeviceBuffer | Array) -> Array:
        xp = self.xp
        if not isinstance(values, DeviceBuffer):
            return values if self._is_here(values) else xp.asarray(to_host(values))
        if xp is np:
            return self.download(values)
        if not values.size:
            return xp.empty(values.shape, values.dtype)
        memory = xp.cuda.UnownedMemory(values.pointer, values.nbytes, values, self.device)
        return xp.ndarray(values.shape, values.dtype, xp.cuda.MemoryPointer(memory, 0))

    def upload(self, array: Array) -> DeviceBuffer:
        if self._is_here(array):
            whole = self.xp.ascontiguousarray(array)
            return DeviceBuffer(whole.data.ptr, array.shape, array.dtype, whole)
        array = to_host(array)
        buffer = self.empty(array.shape, array.dtype)
        if buffer.size:
            self._queue(self.runtime.copy_in, buffer.pointer, array.ravel().view(np.uint8), self._stream)
        return buffer

    def download(self, buffer: DeviceBuffer) -> NDArray:
        array = np.empty(buffer.shape, buffer.dtype)
        if buffer.size:
            self._queue(self.runtime.copy_out, buffer.pointer, array.reshape(-1).view(np.uint8), self._stream)
            self.synchronize()
        return array

    def fetch(self, buffer: DeviceBuffer) -> NDArray:
        # The stream that filled the buffer may be gone by now.
        device = Device(self.runtime, ())
        with device.session():
            return device.download(buffer)

    def _strided(self, view: DeviceView) -> tuple[DeviceBuffer, DeviceBuffer, int]:
        layout = np.array(list(zip(view.shape, view.strides, strict=True)) or [(1, 0)], np.int64)
        return DeviceBuffer(view.pointer, (1,), np.uint8, None), self.upload(layout), len(layout)

    def read(self, view: DeviceView, start: int, stop: int, copy: bool = False) -> DeviceBuffer:
        count = stop - start
        if view.is_plain and not copy:
            return DeviceBuffer(view.pointer + 8 * start, (count,), np.float64, None)
        values, kind = self.empty((count,)), (ord(view.dtype.kind), view.dtype.itemsize)
        self.launch(_ARRAYS, "kde_read", count, *self._strided(view), *kind, start, count, values)
        return values

    def write(self, view: DeviceView, start: int, values: DeviceBuffer) -> None:
        count = len(values)
        self.launch(_ARRAYS, "kde_write", count, *self._strided(view), view.dtype.itemsize, start, count, values)

    def take(self, x: DeviceBuffer, rows: DeviceBuffer) -> DeviceBuffer:
        taken, width = self.empty((len(rows), *x.shape[1:]), x.dtype), x[:1].nbytes // 4
        self.launch(_ARRAYS, "kde_take", len(rows) * width, x.words(), width, rows, len(rows), taken.words())
        return taken

    def expand(self, axes: Sequence[NDArray], columns: tuple[int, ...], start: int, nodes: Any) -> DeviceBuffer:
        listed, count = (None, nodes) if isinstance(nodes, int) else (nodes, len(nodes))
        x, layout = self.empty((count, len(axes))), np.array([*map(len, axes), *columns], np.int64)
        grid = self.upload(np.concatenate(axes)), self.upload(layout), len(axes)
        self.launch(_ARRAYS, "kde_expand", count, *grid, start, listed, count, x)
        return x


class Launches:
    """One method's kernels on a GPU."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu
