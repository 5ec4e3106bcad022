"""The emulation behind `iosim precision`, beside the real kernels. `pytest -s` shows the errors."""

import numpy as np
import pytest

import iosim
from iosim.core.masks import Mask
from iosim.gpu.arrays import NUMPY_TYPES
from iosim.numerics.emulation import Emulation, Quantised
from iosim.numerics.rounding import FORMATS, MULTIPLIERS
from iosim.sim import reference

# Whole waves of tiles of any size, so that the keys are not split: that would round once more.
QUERIES, CHECKED = 132 * 384, 16


def with_bytes_for_weights(emulation):
    """Our fp8 kernel takes no exponential: see kernels/flash3_fp8.cuh."""
    values = np.hstack([emulation.v, np.ones((len(emulation.v), 1))])
    total, largest = 0, emulation.scores.max(axis=1, keepdims=True)
    for tile in emulation.tiles:
        top = (scores := emulation.scores[:, tile]).max(axis=1, keepdims=True)
        bits = np.rint(126 + 8 * np.log2(np.e) * (scores - top)).clip(0).astype(np.uint8)
        weights = bits.view(NUMPY_TYPES["fp8"]).astype(np.float64)
        total += emulation.unit.multiply_add(weights, values[tile]) * np.exp(top - largest)
    return emulation.stored.round(total[:, :-1] / total[:, -1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "value_mean"), [(1024, 0.0), (16384, 0.0), (16384, 1.0)])
@pytest.mark.parametrize(
    ("dtype", "softmax"),
    [("fp16", "naive"), ("fp16", "online"), ("bf16", "naive"), ("bf16", "online")]
    + [("fp8", "online")],
)
def test_a_kernel_has_the_emulated_error(dtype, softmax, n, value_mean):
    import cupy

    if dtype == "fp8" and cupy.cuda.Device().compute_capability != "90":
        pytest.skip("the fp8 kernel needs a Hopper card")
    rng = np.random.default_rng(n)
    q, k, v = (rng.standard_normal((rows, 64)) for rows in (QUERIES, n, n))
    q, k, v = (FORMATS[dtype].round(x) for x in (q, k, v * 0.8 + value_mean))
    on_gpu = (
        cupy.asarray(x.astype(NUMPY_TYPES[dtype]).view(np.uint8)).view(NUMPY_TYPES[dtype])
        for x in (q, k, v)
    )
    out = iosim.attention(*on_gpu, algorithm="naive" if softmax == "naive" else "tiled")
    found = out.get()[:CHECKED].astype(np.float64)
    stored = (Quantised(x, 1.0) for x in (q[:CHECKED], k, v))
    emulation = Emulation(*stored, MULTIPLIERS[dtype, 32])
    emulated = (
        with_bytes_for_weights(emulation) if dtype == "fp8" else getattr(emulation, softmax)()
    )
    exact = reference.attention([q[:CHECKED]], [k], [v], Mask(CHECKED, n))[0][0]
    errors = [np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (found, emulated)]
    print(
        f"\n{dtype} {softmax}, n={n}, mean {value_mean}: kernel {errors[0]:.3e}, "
        f"emulated {errors[1]:.3e}, {np.mean(found == emulated):.1%} of the outputs equal"
    )
    assert errors[0] == pytest.approx(errors[1], rel=0.25)
