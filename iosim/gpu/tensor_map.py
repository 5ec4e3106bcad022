"""Describes tensors to TMA, as MappedTensor in kernels/hopper.cuh reads them."""

from __future__ import annotations

import ctypes
import struct
from functools import cache, lru_cache

from iosim.algorithms.flash3 import PANEL_BYTES
from iosim.core.masks import ceil_div
from iosim.errors import CheckError
from iosim.gpu.device import driver

MAP_BYTES = 128
_ALIGNMENT, _CHUNK_BYTES = 64, 16
# From the driver's enumerations CUtensorMapDataType, ...Swizzle and ...L2promotion. Loads only
# move bits, so their type gives just the size. Sums are made in fp32.
_DATA_TYPES = {1: 0, 2: 1, 4: 7}
_SWIZZLE_128 = 3
_PROMOTE_128 = 2
_Room = ctypes.c_char * (MAP_BYTES + _ALIGNMENT)
_EVERY_ELEMENT = struct.pack("4I", 1, 1, 1, 1)


@cache
def panel_widths(columns: int, element_bytes: int) -> tuple[int, ...]:
    """In columns: of a row's whole panels if it has any, and of what is left, in whole chunks."""
    row_bytes = ceil_div(columns * element_bytes, _CHUNK_BYTES) * _CHUNK_BYTES
    whole, rest = divmod(row_bytes, PANEL_BYTES)
    return tuple(size // element_bytes for size in (PANEL_BYTES * bool(whole), rest) if size)


@lru_cache(maxsize=4096)  # an allocator hands out the same addresses again and again
def encode(
    address: int,
    extents: tuple[int, int, int, int],
    strides_bytes: tuple[int, int, int],
    element_bytes: int,
    box: tuple[int, int, int],
) -> bytes:
    """A map of (column, row, head, sequence) whose box is one panel of (columns, rows, heads)."""
    library = driver()
    assert library is not None
    room = _Room()
    start = -ctypes.addressof(room) % _ALIGNMENT
    status = library.cuTensorMapEncodeTiled(
        ctypes.byref(room, start),
        _DATA_TYPES[element_bytes],
        len(extents),
        ctypes.c_void_p(address),
        struct.pack("4Q", *extents),
        struct.pack("3Q", *strides_bytes),
        struct.pack("4I", *box, 1),
        _EVERY_ELEMENT,
        0,  # not interleaved
        _SWIZZLE_128,
        _PROMOTE_128,
        0,  # zeros beyond the extents
    )
    if status != 0:
        raise CheckError(
            f"The driver refused a tensor map (error {status}) for extents {extents} and strides "
            f"{strides_bytes}. Use contiguous arrays, or the flash2 algorithm."
        )
    return room.raw[start : start + MAP_BYTES]
