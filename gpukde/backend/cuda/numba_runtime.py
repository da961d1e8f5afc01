"""The runtime on Numba-CUDA. It links each kernel as a device function into a Python kernel of one line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numba
import numba_cuda
import numpy as np
from numba import cuda, types
from numpy.typing import NDArray

from gpukde.backend.cuda.pool import Pool
from gpukde.backend.cuda.runtime import Launcher, Parameter

_OUT_OF_MEMORY = 2
# With fewer blocks, Numba-CUDA warns at every launch. Spare blocks return at once.
_FEWEST_BLOCKS = 128


def _check_install() -> None:
    if getattr(cuda, "implementation", None) != "NVIDIA":
        raise RuntimeError(
            "numba-cuda is on the path but not active, as after pip install --target; install it normally"
        )
    if numba.config.ENABLE_CUDASIM:
        raise RuntimeError("NUMBA_ENABLE_CUDASIM is set, and the simulator cannot run CUDA C++; unset it")
    if (version := tuple(map(int, numba_cuda.__version__.split(".")[:2]))) < (0, 30):
        raise RuntimeError(
            f'numba-cuda {numba_cuda.__version__} is too old; pip install "numba-cuda>=0.30", or use CuPy'
        )
    if not hasattr(np, "row_stack") and version <= (0, 30):
        raise RuntimeError(
            f'numba-cuda {numba_cuda.__version__} fails under NumPy {np.__version__}; pip install "numpy<2.5"'
        )


def current_device() -> int:
    _check_install()
    return int(getattr(cuda.gpus.current, "id", 0))


def view_in_place(array: Any) -> Any:
    if hasattr(array, "__cuda_array_interface__"):
        return cuda.as_cuda_array(array)
    from cuda.core.utils import StridedMemoryView

    # The producer orders its work before the default stream, which DLPack calls 1.
    view = StridedMemoryView.from_dlpack(array, stream_ptr=1)
    strides = view.strides and tuple(stride * view.dtype.itemsize for stride in view.strides)
    interface = {"shape": view.shape, "strides": strides, "typestr": view.dtype.str, "data": (view.ptr, True)}
    with cuda.gpus[view.device_id]:
        return cuda.from_cuda_array_interface({**interface, "version": 3, "stream": 1}, owner=view)


def entry_point(source: str, name: str, parameters: Sequence[Parameter]) -> tuple[Callable[..., None], Any]:
    """A Python kernel that calls the C++ function `name`, and its signature."""
    kinds = [numba.from_dtype(parameter.dtype) for parameter in parameters]
    kinds = [types.CPointer(kind) if p.is_pointer else kind for kind, p in zip(kinds, parameters, strict=True)]
    linked = cuda.CUSource("#define LINKED\n" + source, name=f"{name}.cu")
    body = cuda.declare_device(name, types.void(*kinds), link=[linked], abi="c")

    def entry(arguments: tuple) -> None:
        body(*arguments)

    return entry, types.void(types.Tuple(kinds))


@contextmanager
def _current(context: Any) -> Iterator[None]:
    """Leaves the caller's context as it was, whichever library set it."""
    driver = cuda.cudadrv.driver.driver
    driver.cuCtxPushCurrent(context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class NumbaRuntime:
    name, xp = "numba-cuda", np

    def __init__(self, device: int) -> None:
        _check_install()
        self.device, self._driver = device, cuda.cudadrv.driver.driver
        # Left to open the context itself, Numba-CUDA drops whichever one was current.
        with _current(self._driver.cuDevicePrimaryCtxRetain(device)):
            self._context = cuda.current_context()
            self.total_memory = int(self._driver.cuMemGetInfo()[1])
        gpu = self._context.device
        self.description = f"{gpu.name}, numba-cuda {numba_cuda.__version__}"
        self.capability = 10 * gpu.compute_capability[0] + gpu.compute_capability[1]
        self.float64_ratio = int(gpu.SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)
        self.processors, self._pool = int(gpu.MULTIPROCESSOR_COUNT), Pool(self._allocate_block)

    @contextmanager
    def activate(self, stream: int | None) -> Iterator[int]:
        with _current(self._context.handle):
            yield stream or 0

    def watching_memory(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_memory(self) -> int:
        # Asked of the driver, because a memory manager such as RMM's need not know.
        return int(self._driver.cuMemGetInfo()[0]) + self._pool.idle_bytes

    def release(self, limit: float) -> None:
        if self._pool.idle_bytes > limit:
            self._pool.release()
            # Numba's own manager would put off freeing them.
            getattr(self._context.memory_manager, "deallocations", []).clear()

    def is_capturing(self, stream: int) -> bool:
        return int(self._driver.cuStreamIsCapturing(stream)) != 0

    def synchronize(self, stream: int) -> None:
        self._driver.cuStreamSynchronize(stream)

    def allocate(self, size: int, stream: int) -> tuple[int, object]:
        return self._pool.allocate(size, stream)

    def _allocate_block(self, size: int) -> tuple[int, object]:
        try:
            memory = self._context.memalloc(size)
        except cuda.cudadrv.driver.CudaAPIError as error:
            if error.code == _OUT_OF_MEMORY:
                raise MemoryError(f"the GPU has no room for {size} more bytes") from error
            raise
        return int(memory.device_pointer_value), memory

    def clear(self, pointer: int, size: int, stream: int) -> None:
        self._driver.cuMemsetD8Async(pointer, 0, size, stream)

    def copy_in(self, pointer: int, array: NDArray, stream: int) -> None:
        self._driver.cuMemcpyHtoDAsync(pointer, array.ctypes.data, array.nbytes, stream)

    def copy_out(self, pointer: int, array: NDArray, stream: int) -> None:
        self._driver.cuMemcpyDtoHAsync(array.ctypes.data, pointer, array.nbytes, stream)

    def compile(self, source: str, name: str, parameters: Sequence[Parameter]) -> Launcher:
        entry, signature = entry_point(source, name, parameters)
        kernel = cuda.jit(signature)(entry)

        def launch(blocks: int, threads: int, stream: int, arguments: Sequence[Any]) -> None:
            queue = self._context.create_external_stream(stream) if stream else 0
            kernel[max(blocks, _FEWEST_BLOCKS), threads, queue](tuple(arguments))

        return launch


open_runtime = NumbaRuntime
