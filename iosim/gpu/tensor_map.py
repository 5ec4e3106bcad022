"""Describes tensors to TMA, as MappedTensor in kernels/hopper.cuh reads them."""

from __future__ import annotations

import ctypes
import struct
from functools import lru_cache
from typing import Any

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
_EXTENTS, _STRIDES, _BOX = map(struct.Struct, ("4Q", "3Q", "4I"))
_EVERY_ELEMENT = _BOX.pack(1, 1, 1, 1)


def panel_widths(columns: int, element_bytes: int) -> tuple[int, ...]:
    """In columns: of a row's whole panels if it has any, and of what is left, in whole chunks."""
    row_bytes = ceil_div(columns * element_bytes, _CHUNK_BYTES) * _CHUNK_BYTES
    whole, rest = divmod(row_bytes, PANEL_BYTES)
    return tuple(size // element_bytes for size in (PANEL_BYTES * bool(whole), rest) if size)


def packed_boxes(columns: int, element_bytes: int, rows: int, heads: int) -> tuple[bytes, ...]:
    """What one request moves, for each of the `panel_widths`."""
    return tuple(_BOX.pack(w, rows, heads, 1) for w in panel_widths(columns, element_bytes))


@lru_cache(maxsize=4096)  # an allocator hands out the same addresses again and again
def encode(
    address: int,
    extents: tuple[int, int, int, int],
    strides_bytes: tuple[int, int, int],
    element_bytes: int,
    boxes: tuple[bytes, ...],
) -> bytes:
    """A map of (column, row, head, sequence) for each of the `packed_boxes`."""
    library: Any = driver()
    room, maps = _Room(), b""
    start = -ctypes.addressof(room) % _ALIGNMENT
    for box in boxes:
        status = library.cuTensorMapEncodeTiled(
            ctypes.byref(room, start),
            _DATA_TYPES[element_bytes],
            4,
            ctypes.c_void_p(address),
            _EXTENTS.pack(*extents),
            _STRIDES.pack(*strides_bytes),
            box,
            _EVERY_ELEMENT,
            0,  # not interleaved
            _SWIZZLE_128,
            _PROMOTE_128,
            0,  # zeros beyond the extents
        )
        if status != 0:
            raise CheckError(
                f"The driver refused a tensor map (error {status}) for extents {extents} and "
                f"strides {strides_bytes}. Use contiguous arrays, or the flash2 algorithm."
            )
        maps += room.raw[start : start + MAP_BYTES]
    return maps
