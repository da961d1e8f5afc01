"""The runtime on Numba-CUDA. It links each kernel as a device function into a Python kernel of one line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numba import cuda, types
from numpy.typing import NDArray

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
    if not hasattr(np, "row_stack") and tuple(map(int, cuda.__version__.split(".")[:2])) <= (0, 30):
        raise RuntimeError(
            f'numba-cuda {cuda.__version__} fails under NumPy {np.__version__}; pip install "numpy<2.5"'
        )


def current_device() -> int:
    _check_install()
    return int(cuda.current_context().device.id)


def entry_point(source: str, name: str, parameters: Sequence[Parameter]) -> tuple[Callable[..., None], Any]:
    """A Python kernel that calls the C++ function `name`, and its signature."""
    kinds = [numba.from_dtype(parameter.dtype) for parameter in parameters]
    kinds = [
        types.CPointer(kind) if p.is_pointer else kind for kind, p in zip(kinds, parameters, strict=True)
    ]
    linked = cuda.CUSource("#define LINKED\n" + source, name=f"{name}.cu")
    body = cuda.declare_device(name, types.void(*kinds), link=[linked], abi="c")

    def entry(arguments: tuple) -> None:
        body(*arguments)

    return entry, types.void(types.Tuple(kinds))


def _stream(handle: int) -> Any:
    return cuda.external_stream(handle) if handle else cuda.default_stream()


def _bytes_at(pointer: int, size: int) -> Any:
    return cuda.from_cuda_array_interface(
        {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 3}
    )


class NumbaRuntime:
    name = "numba-cuda"

    def __init__(self, device: int) -> None:
        _check_install()
        self.device, self._context = device, cuda.gpus[device].get_primary_context()
        gpu = self._context.device
        model = gpu.name.decode() if isinstance(gpu.name, bytes) else gpu.name
        self.description, self.processors = (
            f"{model}, numba-cuda {cuda.__version__}",
            gpu.MULTIPROCESSOR_COUNT,
        )
        with self.activate(None):
            self.total_memory = int(self._context.get_memory_info().total)

    @contextmanager
    def activate(self, stream: int | None) -> Iterator[int]:
        # Pushing and popping leaves the caller's context as it was, whichever library set it.
        self._context.push()
        try:
            yield stream or 0
        finally:
            self._context.pop()

    def free_memory(self) -> int:
        return int(self._context.get_memory_info().free)

    def synchronize(self, stream: int) -> None:
        _stream(stream).synchronize()

    def allocate(self, size: int) -> tuple[int, object]:
        try:
            array = cuda.device_array(size, np.uint8)
        except cuda.cudadrv.driver.CudaAPIError as error:
            if error.code == _OUT_OF_MEMORY:
                raise MemoryError(f"the GPU has no room for {size} more bytes") from error
            raise
        return array.__cuda_array_interface__["data"][0], array

    def copy_in(self, pointer: int, array: NDArray, stream: int) -> None:
        _bytes_at(pointer, array.nbytes).copy_to_device(array, stream=_stream(stream))

    def copy_out(self, pointer: int, array: NDArray, stream: int) -> None:
        _bytes_at(pointer, array.nbytes).copy_to_host(array, stream=_stream(stream))

    def compile(self, source: str, name: str, parameters: Sequence[Parameter]) -> Launcher:
        entry, signature = entry_point(source, name, parameters)
        kernel = cuda.jit(signature)(entry)

        def launch(blocks: int, threads: int, stream: int, arguments: Sequence[Any]) -> None:
            kernel[max(blocks, _FEWEST_BLOCKS), threads, _stream(stream)](tuple(arguments))

        return launch


open_runtime = NumbaRuntime
