"""The array libraries that callers use: how to see their arrays, and how to make one of the same kind."""

import importlib.util
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.protocol import Backend, BackendError, DeviceBackend
from gpukde.backend.records import DeviceView

# DLPack's numbers for plain and pinned host memory, and for CUDA's device and managed memory.
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)


def interface_view(array: Any, device: int | None) -> DeviceView:
    """Read the CUDA array interface."""
    interface = array.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # The interface calls the default stream 1.
    stream = 0 if interface.get("stream") == 1 else interface.get("stream")
    return DeviceView(interface["data"][0] or 0, shape, tuple(strides), dtype, stream, device)


def _is_extension(dtype: np.dtype) -> bool:
    """Whether it is a type that NumPy lacks, such as bfloat16. Their `kind` does not tell."""
    return dtype.type.__module__.startswith("ml_dtypes")


class Library:
    """NumPy, and the operations that other libraries override. Those on a GPU remember which one."""

    on_gpu = False
    device: int | None = None
    # What a pickle calls it. Arrays on a GPU load as NumPy's, so that they open on any machine.
    portable_name = "numpy"

    def readable(self, array: Any, name: str) -> Any:
        """The array in a type that NumPy has."""
        return array

    def to_host(self, array: Any) -> NDArray:
        return np.asanyarray(array)

    def from_host(self, array: NDArray) -> Any:
        return array[()] if array.ndim == 0 else array

    def view(self, array: Any) -> DeviceView:
        return interface_view(array, self.device)

    def current_stream(self) -> int | None:
        """The stream in whose order the library hands out memory now, if it has one."""
        return None

    def empty(self, shape: tuple[int, ...], backend: Backend) -> Any:
        """Float64 memory on the GPU, to be filled and passed to `adopt`."""
        return backend.empty(shape)

    def adopt(self, array: Any, backend: DeviceBackend) -> Any:
        return array

    def assign(self, out: Any, array: NDArray) -> None:
        out[...] = self.from_host(array)


class _Cupy(Library):
    on_gpu = True

    def __init__(self, array: Any) -> None:
        self.device = array.device.id

    def readable(self, array: Any, name: str) -> Any:
        import cupy

        if not _is_extension(array.dtype):
            return array
        with cupy.cuda.Device(self.device):
            return array.astype(np.float32)

    def to_host(self, array: Any) -> NDArray:
        return array.get()

    def from_host(self, array: NDArray) -> Any:
        import cupy

        with cupy.cuda.Device(self.device):
            return cupy.asarray(array)

    def view(self, array: Any) -> DeviceView:
        import cupy

        # The interface names the current stream of the current device.
        with cupy.cuda.Device(self.device):
            return super().view(array)

    def current_stream(self) -> int:
        import cupy

        with cupy.cuda.Device(self.device):
            return int(cupy.cuda.get_current_stream().ptr)

    def empty(self, shape: tuple[int, ...], backend: Backend) -> Any:
        import cupy

        with cupy.cuda.Device(self.device):
            return cupy.empty(shape, np.float64)

    def assign(self, out: Any, array: NDArray) -> None:
        import cupy

        with cupy.cuda.Device(self.device):
            super().assign(out, array)


class _Numba(Library):
    on_gpu = True

    def __init__(self, array: Any) -> None:
        self.device = int(array.gpu_data.context.device.id)

    def _span(self, array: Any) -> tuple[Any, NDArray, NDArray]:
        """The bytes that it spans, a host copy of them, and its values there. Numba refuses some strides."""
        from numba import cuda

        view = self.view(array)
        start, stop = view.addresses
        span = cuda.from_cuda_array_interface(
            {"shape": (stop - start,), "typestr": "|u1", "data": (start, False), "version": 3}
        )
        if array.stream:
            array.stream.synchronize()
        copy = span.copy_to_host()
        return span, copy, np.ndarray(view.shape, view.dtype, copy, view.pointer - start, view.strides)

    def to_host(self, array: Any) -> NDArray:
        from numba import cuda

        with cuda.gpus[self.device]:
            return self._span(array)[2] if array.size else np.empty(array.shape, array.dtype)

    def from_host(self, array: NDArray) -> Any:
        from numba import cuda

        with cuda.gpus[self.device]:
            return cuda.to_device(array)

    def view(self, array: Any) -> DeviceView:
        # Its interface warns when the array is bound to `default_stream()`.
        pointer, stream = array.device_ctypes_pointer.value or 0, array.stream and int(array.stream.handle)
        return DeviceView(pointer, array.shape, array.strides, array.dtype, stream, self.device)

    def empty(self, shape: tuple[int, ...], backend: Backend) -> Any:
        from numba import cuda

        with cuda.gpus[self.device]:
            return cuda.device_array(shape, np.float64)

    def assign(self, out: Any, array: NDArray) -> None:
        from numba import cuda

        if out.size:
            with cuda.gpus[self.device]:
                span, copy, values = self._span(out)
                values[...] = array
                span.copy_to_device(copy)


class _Torch(Library):
    def __init__(self, array: Any) -> None:
        self._place, self.on_gpu, self.device = array.device, array.is_cuda, array.device.index
        self.portable_name = "numpy" if self.on_gpu else "torch"

    def readable(self, array: Any, name: str) -> Any:
        import torch

        if array.requires_grad:
            raise ValueError(
                f"{name} requires gradients, which only the array arguments of gpukde.evaluate can have. "
                "Use that, or call detach() first."
            )
        native = not array.is_floating_point() or array.dtype in (torch.float16, torch.float32, torch.float64)
        return array.resolve_neg() if native else array.float()

    def to_host(self, array: Any) -> NDArray:
        return array.numpy(force=True)

    def from_host(self, array: NDArray) -> Any:
        import torch

        # Apple's GPUs have no float64.
        return torch.from_numpy(array).to(self._place, torch.float32 if self._place.type == "mps" else None)

    def current_stream(self) -> int:
        import torch

        return int(torch.cuda.current_stream(self._place).cuda_stream)

    def view(self, array: Any) -> DeviceView:
        return super().view(array)._replace(stream=self.current_stream())

    def empty(self, shape: tuple[int, ...], backend: Backend) -> Any:
        import torch

        return torch.empty(shape, dtype=torch.float64, device=self._place)


class _Jax(Library):
    def __init__(self, array: Any) -> None:
        import jax

        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "only the array arguments of gpukde.evaluate can be traced. Use that, or make this call outside "
                "jax.jit and jax.grad."
            )
        first, *others = sorted(array.devices(), key=lambda device: device.id)
        # JAX's devices cannot be pickled.
        self._place = first.platform, first.id
        self.on_gpu = not others and "cuda" in first.client.platform_version.lower()
        self.device = first.local_hardware_id if self.on_gpu else None
        self.portable_name = "numpy" if self.on_gpu else "jax"

    def readable(self, array: Any, name: str) -> Any:
        return (array.astype(np.float32) if _is_extension(array.dtype) else array).block_until_ready()

    def from_host(self, array: NDArray) -> Any:
        import jax

        platform, number = self._place
        return jax.device_put(array, next(device for device in jax.devices(platform) if device.id == number))

    def empty(self, shape: tuple[int, ...], backend: Backend) -> Any:
        import jax

        return backend.empty(shape, jax.dtypes.canonicalize_dtype(np.float64))

    def adopt(self, array: Any, backend: DeviceBackend) -> Any:
        import jax.numpy as jnp

        backend.synchronize()
        # JAX borrows the memory, so the copy must finish while `array` is alive.
        return jnp.array(array, copy=True).block_until_ready()


class _Dask(Library):
    portable_name = "dask"

    def to_host(self, array: Any) -> NDArray:
        return library_of(values := array.compute()).to_host(values)

    def from_host(self, array: NDArray) -> Any:
        import dask.array

        return dask.array.from_array(array, name=False)

    def __reduce__(self) -> str:
        return "DASK"


NUMPY, DASK = Library(), _Dask()


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing: a library that was never imported made no value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "npartitions")


def library_named(name: str) -> Library:
    """The library of that `portable_name`, or NumPy if it is not installed."""
    if name == "numpy" or importlib.util.find_spec(name) is None:
        return NUMPY
    if name == "dask":
        return DASK
    return library_of(importlib.import_module("jax.numpy" if name == "jax" else name).zeros(0))


def library_of(array: Any) -> Library:
    if is_instance(array, "cupy", "ndarray"):
        return _Cupy(array)
    if is_instance(array, "torch", "Tensor"):
        return _Torch(array)
    if is_instance(array, "jax", "Array"):
        return _Jax(array)
    return _Numba(array) if is_instance(array, "numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase") else NUMPY


def from_protocol(value: Any, name: str) -> Any:
    """View an array of any other library in place, if it has DLPack or the CUDA array interface."""
    device = value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else None
    if device in _DLPACK_CUDA or hasattr(value, "__cuda_array_interface__"):
        if (viewed := registry.view_in_place(value)) is not None:
            return viewed
        if device is None and not hasattr(value, "__array__"):
            raise BackendError(f"{name} is on a GPU, and no GPU back end works here; {registry.install_hint('cupy')}")
    if device is None or hasattr(value, "__array__"):
        return value
    return np.from_dlpack(value) if device in _DLPACK_HOST else np.from_dlpack(value, device="cpu")
