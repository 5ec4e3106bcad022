"""iosim in PyTorch, beside SDPA: a call's host time, whole models, and a small training run.

    python -m benchmarks.races.from_torch

It needs transformers. Once the kernels are compiled, it takes about ten seconds on an H100.
"""

from __future__ import annotations

import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

import iosim.torch
from iosim.gpu import compiler

DEVICE, CALLS, ROUNDS, STEPS = "cuda", 100, 3, 60
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
# Two layers as in Llama-3-8B, Mistral-7B and Gemma-2-9B, with a small vocabulary.
LAYERS = {"num_hidden_layers": 2, "vocab_size": 1024, "intermediate_size": 14336, "pad_token_id": 0}
EIGHT_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, int]] = {
    "llama": EIGHT_B,
    "mistral": EIGHT_B | {"sliding_window": 4096},
    "gemma2": {"hidden_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 8},
}
LONG, PADDED = (8192,), (2048, 1500, 1100, 700)


def host_us(function: Callable[..., Any], rounds: Sequence[Sequence[Any]]) -> float:
    """The median round's mean. The first compiles, and the card keeps up with the host."""
    means = []
    for calls in rounds:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        means.append((time.perf_counter() - start) / len(calls) * 1e6)
    return statistics.median(means[1:])


def host_times() -> Iterator[str]:
    q, k = (torch.randn(1, h, 4096, 128, dtype=torch.bfloat16, device=DEVICE) for h in (32, 8))

    def call(n: int, n_kv: int) -> list[Any]:
        return [q[:, :, :n], k[:, :, :n_kv], k[:, :, :n_kv], None, 0.0, n > 1]

    def in_rounds(calls: list[Any], size: int) -> list[list[Any]]:
        return [calls[i * size : (i + 1) * size] for i in range(ROUNDS + 1)]

    count, prompt = CALLS * (ROUNDS + 1), call(512, 512)
    training = [x.clone().requires_grad_() for x in prompt[:3]] + prompt[3:]
    lengths = random.Random(0).sample(range(10, 4000), count)
    cases = {
        "Prefill, a new length each call": in_rounds([call(n, n) for n in lengths], 40),
        "Prefill, one shape": in_rounds([prompt] * count, CALLS),
        "Prefill that keeps its gradient": in_rounds([training] * count, CALLS),
        "Decode, a longer cache each call": in_rounds(
            [call(1, 1900 + i) for i in range(count)], CALLS
        ),
    }
    ours = partial(iosim.torch.scaled_dot_product_attention, enable_gqa=True)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    yield "| Host time a call (µs) | iosim | SDPA | Kernels built |\n|---|--:|--:|--:|"
    for name, rounds in cases.items():
        before = compiler.cubin_file.cache_info().misses
        own_us = host_us(ours, rounds)
        # SDPA's default backend may plan for each new length. The flash backend does not.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            their_us = host_us(sdpa, rounds)
        if "each call" not in name:
            their_us = min(their_us, host_us(sdpa, rounds))
        builds = compiler.cubin_file.cache_info().misses - before
        yield f"| {name} | {own_us:.0f} | {their_us:.0f} | {builds} |"


def made(name: str, dtype: Any, **fields: Any) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **fields), dtype=dtype)


def left_padded(tokens: Any, lengths: Any) -> dict[str, Any]:
    """A batch, with no label for a token that only padding precedes."""
    places = torch.arange(tokens.shape[1], device=DEVICE) - tokens.shape[1] + lengths[:, None]
    labels = tokens.where(places > 0, -100)
    return {"input_ids": tokens, "attention_mask": (places >= 0).long(), "labels": labels}


def time_ms(function: Callable[[], Any]) -> float:
    """By the host's clock, as a user waits for it."""
    times = []
    for _ in range(ROUNDS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def deterministic_cost() -> Iterator[str]:
    yield "\n| Backward pass, causal, n=4096 | Deterministic time over the usual |\n|---|--:|"
    for d in (128, 64):
        inputs = torch.randn(3, 16, 16, 4096, d, dtype=torch.bfloat16, device=DEVICE)
        q, k, v = (x.requires_grad_() for x in inputs)
        times = []
        for deterministic in (True, False):
            torch.use_deterministic_algorithms(deterministic)
            out = iosim.torch.attention(q, k, v, causal=True)
            backward = partial(torch.autograd.grad, out, (q, k, v), out, retain_graph=True)
            times.append(time_ms(backward))
        yield f"| d={d} | {times[0] / times[1]:.2f} |"


def model_figures(model: Any) -> list[float]:
    torch.manual_seed(0)
    long, padded = (
        left_padded(
            torch.randint(1, 1024, (len(n), n[0]), device=DEVICE), torch.tensor(n).to(DEVICE)
        )
        for n in (LONG, PADDED)
    )
    with torch.no_grad():
        prefills = [time_ms(partial(model, **x, use_cache=False)) for x in (long, padded)]
        out = model(**padded, use_cache=True)
        key = next(key for key in out if key not in ("loss", "logits"))  # its cache
        mask = torch.nn.functional.pad(padded["attention_mask"], (0, ROUNDS + 1), value=1)
        masks = (mask[:, : PADDED[0] + 1 + i].contiguous() for i in range(ROUNDS + 1))
        step = partial(model, padded["input_ids"][:, -1:], **{key: out[key]})
        decode = time_ms(lambda: step(attention_mask=next(masks)))
    training = time_ms(lambda: model(**padded, use_cache=False).loss.backward())
    return [*prefills, decode, training, out.loss.item()]


def whole_models() -> Iterator[str]:
    """Gemma-2 stands beside `eager`, since `sdpa` has no soft cap."""
    yield "\n| Model | Attention | Prefill (ms) | Padded prefill | Decode | Training step | Loss |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    for name, fields in MODELS.items():
        model = made(name, torch.bfloat16, **LAYERS, **fields)
        for attention in ("iosim", "eager" if name == "gemma2" else "sdpa"):
            model.set_attn_implementation(attention)
            *times, loss = model_figures(model)
            cells = " | ".join(f"{time:.2f}" for time in times)
            yield f"| {name} | `{attention}` | {cells} | {loss:.4f} |"


def losses(attention: str) -> list[float]:
    """Of a small Llama that learns the licence's text byte by byte, in padded batches."""
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "use_cache": False}
    model = made("llama", torch.float32, **sizes, num_hidden_layers=2, num_attention_heads=4)
    model.set_attn_implementation(attention)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    windows = torch.tensor(list(TEXT.read_bytes()), device=DEVICE).unfold(0, 512, 1)
    found = []
    for _ in range(STEPS):
        tokens = windows[torch.randint(len(windows), (16,))]
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(**left_padded(tokens, torch.randint(9, 512, (16,), device=DEVICE))).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def training_run() -> Iterator[str]:
    ours, theirs = losses("iosim"), losses("sdpa")
    gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    yield (
        f"\nLoss over {STEPS} steps: {ours[0]:.3f} to {ours[-1]:.3f} on iosim, "
        f"{theirs[0]:.3f} to {theirs[-1]:.3f} on SDPA. They differ by at most {gap:.2%}."
    )


def main() -> None:
    warnings.filterwarnings("error", "iosim")  # a fallback would time PyTorch's kernels as ours
    for part in (host_times, deterministic_cost, whole_models, training_run):
        for line in part():
            print(line, flush=True)


if __name__ == "__main__":
    main()
