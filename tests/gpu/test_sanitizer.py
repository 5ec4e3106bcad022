"""Runs every kernel under compute-sanitizer. This file is also the program that it watches."""

import pytest

RAGGED = {"n": 197, "n_kv": 331, "heads": 4, "kv_heads": 2}
VARIED = {"lengths": (1, 300, 129), "kv_lengths": (77, 300, 2), "heads": 2, "causal": True}
SPARSE = {"mask": lambda b, h, q, kv: abs(q - kv) < 50 * (1 + h), "sinks": True}
LATENT = {"n": 1, "n_kv": 531, "d": 576, "d_v": 512, "latent": True, "heads": 16, "kv_heads": 1}
CASES = [
    ("naive", {"d": 72, "pass_": "both", "causal": True, **RAGGED}, 1),
    ("naive", {"n": 2, "n_kv": 66001, "d": 64}, 1),
    ("flash1", {"d": 128, "window": 100, **RAGGED}, 1),
    ("flash2", {"d": 128, "pass_": "both", **VARIED}, 1),
    ("flash2", {"d": 200, "pass_": "both", **RAGGED}, 3),
    ("flash3", {"d": 128, "pass_": "both", **VARIED}, 1),
    ("flash3", {"d": 64, "pass_": "both", **RAGGED}, 2),
    ("flash3", {"d": 200, "pass_": "backward", "causal": True, **RAGGED}, 4),
    ("flash3", {"d": 88, "pass_": "backward", **RAGGED}, 2),
    ("flash3", {"n": 5, "n_kv": 331, "d": 80, "heads": 7, "kv_heads": 1}, 2),
    ("flash3", {"d": 192, "d_v": 128, **RAGGED, **SPARSE}, 2),
    ("flash3", {"d": 128, "page_size": 1, **VARIED}, 2),
    ("latent", {"page_size": 16, **LATENT}, 3),
    ("decode", {"page_size": 5, **LATENT}, 9),
    ("flash2", {"d": 192, "d_v": 128, "page_size": 16, **VARIED}, 1),
    ("flash3", {"d": 128, "pass_": "both", "softcap": 30, **RAGGED}, 1),
    ("flash3", {"n": 3, "n_kv": 1331, "d": 64}, 9),
    ("flash3", {"n": 130, "d": 256, "heads": 70}, 1),
    ("flash3", {"d": 128, "dtype": "fp8", **RAGGED}, 1),
    ("flash3", {"d": 40, "dtype": "fp8", "n": 450, "n_kv": 200, "heads": 4, "kv_heads": 1}, 1),
    ("decode", {"n": 1, "n_kv": 1031, "d": 128, "heads": 8, "kv_heads": 2}, 3),
    ("decode", {"n": 3, "n_kv": 1031, "d": 64, "heads": 8, "kv_heads": 1, "kv_dtype": "fp8"}, 1),
]


@pytest.mark.gpu
def test_sanitizer_is_clean(sanitized):
    assert "ran every case" in sanitized(__file__)


def run_cases():
    import cupy

    from iosim.algorithms import ALGORITHMS, build
    from iosim.core.launch import Tiles
    from iosim.core.problem import Problem
    from iosim.gpu.cards import choose_gpu
    from iosim.gpu.measure import precompile, prepare

    cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array's end
    gpu, schedules = choose_gpu(), []
    for name, shape, splits in CASES:
        problem = Problem(**shape)
        for tiles in ALGORITHMS[name].method(problem.pass_).candidates(problem, gpu)[:1]:
            schedules.append(build(name, problem, gpu, tiles._replace(splits=splits)))
    for name in ("flash2", "flash3"):  # whose splits are joined in clusters
        problem, tiles = Problem(d=128, **RAGGED), Tiles(64, 64, 5)
        if not ALGORITHMS[name].forward.why_unlaunchable(problem, gpu, tiles):
            schedules.append(build(name, problem, gpu, tiles))
    precompile(schedules)
    for schedule in schedules:
        call = prepare(schedule)
        call()
        cupy.cuda.runtime.deviceSynchronize()
    print("ran every case")


if __name__ == "__main__":
    run_cases()
