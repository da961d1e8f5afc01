"""Launches the kernels of the product method."""

from gpukde.backend.cuda.device import Device
from gpukde.backend.products import Format


class CudaProducts(Device):
    formats: tuple[Format, ...] = ()
