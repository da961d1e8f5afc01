"""Arrays on the emulated GPU. They refuse what CuPy refuses, and count the waits and transfers that CuPy would make.

They are stricter in one way: NumPy's own functions do not dispatch to them, so code must name its namespace.
"""

import ctypes
import operator
from types import SimpleNamespace

import numpy as np

from tests.emulator.gpu import Gpu, alloc, current_stream, is_live, off_the_clock

# Keywords of NumPy's that CuPy's functions lack.
_REFUSED = {"where", "initial", "mode", "sorted", "stable"}


def _unwrap(value, owners):
    if isinstance(value, ndarray):
        owners.append(value)
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(_unwrap(item, owners) for item in value) if type(value) in (tuple, list) else value


def _wrap(value, owners):
    if isinstance(value, tuple | list):
        return tuple(_wrap(item, owners) for item in value)
    if not isinstance(value, np.ndarray | np.generic | int | float):
        return value
    value = np.asarray(value)
    for owner in owners:
        if value is owner._values:
            return owner
        if np.may_share_memory(value, owner._values):
            return ndarray._over(value, owner._memory)
    Gpu.calls += 1
    Gpu.streams_used.add(current_stream().ptr)
    return _copy_of(value)


def _copy_of(values):
    array = empty(values.shape, values.dtype)
    array._values[...] = values
    return array


@off_the_clock()
def _fetch(array):
    Gpu.waits += 1
    Gpu.copies += 1
    Gpu.bytes_out += array.nbytes
    return array._values.copy()


def emulated(function, waits=0, refused=(), needs_array=False):
    """A NumPy function on the emulated GPU. Like a GPU, it never warns."""

    @off_the_clock()
    def call(*arguments, **options):
        if unknown := {*_REFUSED, *refused} & set(options):
            raise TypeError(f"CuPy's {function.__name__} does not take {unknown}")
        owners = []
        values, options = _unwrap(arguments, owners), {name: _unwrap(own, owners) for name, own in options.items()}
        if needs_array and not all(isinstance(own, ndarray) for own in arguments[:needs_array]):
            raise TypeError(f"CuPy's {function.__name__} takes only its own arrays")
        Gpu.waits += waits
        with np.errstate(all="ignore"):
            return _wrap(function(*values, **options), owners)

    return call


def elementwise(function):
    """A ufunc, or the like. It takes arrays and numbers, but no lists."""
    inner = emulated(function)

    def call(*arguments, **options):
        if any(isinstance(own, tuple | list) for own in arguments):
            raise TypeError("Unsupported type <class 'list'>")
        return inner(*arguments, **options)

    return call


def _index(index):
    """Lists and NumPy's arrays are uploaded, and a mask's size is waited for."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, ndarray):
            Gpu.waits += part.dtype == bool
            part = part._values
        elif isinstance(part, list | np.ndarray):
            Gpu.bytes_in += np.asarray(part).nbytes
        parts.append(part)
    return tuple(parts)


class ndarray:
    device = SimpleNamespace(id=0)
    __array_ufunc__ = __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        assert is_live(memptr.ptr, memptr.size), "an array passed the end of device memory"
        block = (ctypes.c_char * memptr.size).from_address(memptr.ptr)
        self._values, self._memory = np.ndarray(shape, dtype, block, strides=strides), memptr

    @classmethod
    def _over(cls, values, memory):
        array = cls.__new__(cls)
        array._values, array._memory = values, memory
        return array

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "strides", "itemsize", "flags"):
            return getattr(self._values, name)
        raise AttributeError(f"the emulator's arrays have no {name}")

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "stream": current_stream().ptr or 1}

    def __dlpack__(self, **options):
        return self._values.__dlpack__()

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, *arguments):
        return NotImplemented

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    @off_the_clock()
    def __getitem__(self, index):
        index = _index(index)
        return _wrap(self._values[index if any(part is ... for part in index) else (*index, ...)], [self])

    @off_the_clock()
    def __setitem__(self, index, values):
        if isinstance(values, tuple | list):
            raise ValueError("non-scalar values cannot be used for fill")
        Gpu.calls += 1
        Gpu.streams_used.add(current_stream().ptr)
        self._values[_index(index)] = _unwrap(values, [])

    @property
    def T(self):
        return ndarray._over(self._values.T, self._memory)

    @property
    def real(self):
        return ndarray._over(self._values.real, self._memory)

    def get(self):
        return _fetch(self)


_METHODS = """
    all any argmax argmin astype clip copy cumsum dot fill max mean min prod ravel reshape round searchsorted
    squeeze std sum swapaxes take transpose var view
"""
_ARITHMETIC = """
    add sub mul truediv floordiv mod pow matmul and or xor lshift rshift
"""
for _name in _METHODS.split():
    setattr(ndarray, _name, emulated(getattr(np.ndarray, _name)))
for _name in ("item", "tolist", "__bool__", "__float__", "__int__"):
    setattr(ndarray, _name, lambda self, name=_name: getattr(_fetch(self), name)())
for _name in _ARITHMETIC.split():
    for _kind in ("", "r", "i"):
        setattr(ndarray, f"__{_kind}{_name}__", elementwise(getattr(np.ndarray, f"__{_kind}{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", elementwise(getattr(operator, _name)))


def _argsort(values, axis=-1, kind=None):
    """In 1-D CuPy sorts by radix. That is stable, and puts a NaN first if its sign is negative."""
    first = np.isnan(values) & np.signbit(values) & (values.ndim == 1)
    return np.lexsort([values, ~first], axis)


argsort, ndarray.argsort = emulated(_argsort, needs_array=1), emulated(_argsort, refused=["kind"])
sort = emulated(lambda values, axis=-1: np.take_along_axis(values, _argsort(values, axis), axis), needs_array=1)


def empty(shape, dtype=np.float64):
    memory = alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray._over(np.ndarray(shape, dtype, memory.block), memory)


@off_the_clock()
def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values if dtype is None else values.astype(dtype, copy=False)
    if interface := getattr(values, "__cuda_array_interface__", None):
        return asarray(ndarray._over(np.asarray(SimpleNamespace(__array_interface__=interface)), values), dtype)
    values = np.asarray(values, dtype)
    Gpu.copies += 1
    Gpu.bytes_in += values.nbytes
    return _copy_of(values)


def asnumpy(values):
    return values.get() if isinstance(values, ndarray) else np.asarray(values)


def from_dlpack(array):
    return ndarray._over(np.from_dlpack(SimpleNamespace(__dlpack__=array.__dlpack__)), array)
