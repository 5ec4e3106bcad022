"""The kernels' rounding error beside eager PyTorch's.

    python -m benchmarks.numerics.kernel_error

Inputs are standard normal, at n=4096, d=128 and 4 heads. An error is the root mean square of the
difference from float64, over that of the float64 result.

Recorded on an H100. The kernels' columns compare with float64 on the same rounded inputs.

    inputs  rounding them alone  eager PyTorch    naive   flash1   flash2   flash3
    fp16                3.8e-04        7.4e-04  5.8e-04  3.0e-04  2.8e-04  3.0e-04
    bf16                3.0e-03        5.9e-03  4.7e-03  2.4e-03  2.3e-03  2.4e-03
    fp8                 4.8e-02
"""

from __future__ import annotations

from typing import Any

import torch

import iosim

ALGORITHMS = ("naive", "flash1", "flash2", "flash3")
FP8 = torch.float8_e4m3fn


def eager(q: Any, k: Any, v: Any) -> Any:
    return torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v


def error(found: Any, expected: Any) -> str:
    return f"{(found.double() - expected).norm() / expected.norm():.1e}"


def ours(inputs: list[Any], algorithm: str) -> Any:
    return torch.from_dlpack(iosim.attention(*inputs, algorithm=algorithm))


def main() -> None:
    torch.manual_seed(0)
    drawn = [torch.randn(4, 4096, 128, device="cuda", dtype=torch.float64) for _ in "qkv"]
    print("| Inputs | Rounding the inputs alone | Eager PyTorch | " + " | ".join(ALGORITHMS) + " |")
    print("|---" * (3 + len(ALGORITHMS)) + "|")
    for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16), ("fp8", FP8)):
        inputs = [x.float().to(dtype) for x in drawn]
        exact = eager(*(x.double() for x in inputs))
        cells = [name, error(exact, eager(*drawn))]
        cells.append("" if dtype is FP8 else error(eager(*inputs), exact))
        for algorithm in ALGORITHMS:
            runs = dtype is not FP8 or algorithm == "flash3"
            cells.append(error(ours(inputs, algorithm), exact) if runs else "")
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
