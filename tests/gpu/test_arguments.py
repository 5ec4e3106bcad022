"""The numbers that the host works out for the kernels. None of this needs a GPU."""

import struct

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from iosim.gpu.arguments import as_divisors
from iosim.gpu.launch import spreading_bytes
from iosim.gpu.tensor_map import panel_widths
from iosim.hardware.datasheet import load_gpu

LARGEST = 2**31 - 1


@given(st.integers(1, LARGEST), st.integers(0, LARGEST))
@example(1, LARGEST)
@example(2**30 + 1, LARGEST)
@example(7, LARGEST)
def test_a_product_gives_the_exact_quotient(divisor, number):
    _, inverse, shift = struct.unpack("3I", as_divisors(divisor))
    assert shift < 64
    for x in (number, number - number % divisor, max(0, number - number % divisor - 1)):
        assert x * inverse >> shift == x // divisor


@pytest.mark.parametrize(
    ("columns", "element_bytes", "widths"),
    [(128, 2, (64,)), (80, 2, (64, 16)), (37, 2, (40,)), (60, 2, (64,)), (72, 4, (32, 8))]
    + [(200, 1, (128, 80)), (64, 1, (64,))],
)
def test_a_narrow_last_panel_has_a_box_of_its_own(columns, element_bytes, widths):
    assert panel_widths(columns, element_bytes) == widths


@pytest.mark.parametrize("card", ["h100", "b200", "rtx5090"])
@pytest.mark.parametrize("static_bytes", [0, 5120])
def test_blocks_that_start_early_have_room_for_one_wave_and_no_more(card, static_bytes):
    gpu = load_gpu(card)
    *shares, last = spreading_bytes(8, static_bytes, gpu)
    own_bytes = static_bytes + gpu.reserved_shared_bytes
    fitting = [gpu.shared_bytes_per_sm // (share + own_bytes) for share in shares]
    assert (fitting, last) == ([2, 2, 3, 4, 5, 6, 7], 0)
