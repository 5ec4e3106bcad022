"""Follows the advice of `iosim judge` on three models, and sets the saving against the promise.

    python -m benchmarks.accuracy.advice --record   # needs a GPU, PyTorch and transformers
    python -m benchmarks.accuracy.advice            # the table, from the traces that were recorded

A promise is made from the trace before the change alone. A measured saving is the fall in the
GPU's time for the whole step, and not only for its attention. Models have two layers, in bf16.

Recorded on an H100, following the advice for cuDNN. Times are in microseconds.

    case                                              step  promised  measured  difference
    eager GPT-2 medium, inference                    4,072     2,044     2,117         +4%
    eager GPT-2 medium, training                    10,946     4,370     4,722         +8%
    padded BERT-large, efficient backend, inference  2,837       439       394        -10%
    padded BERT-base, efficient backend, training    7,641     1,514     1,694        +12%
    Llama with repeated KV heads, prefill           15,339       768       775         +1%
    Llama with repeated KV heads, decode             1,462       700       697         +0%
"""

import argparse
import gzip
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import iosim

FOLDER = Path(__file__).parents[1] / "data" / "advice"
CASES = {
    "gpt2_inference": "Eager GPT-2 medium, inference",
    "gpt2_training": "Eager GPT-2 medium, training",
    "bert_inference": "Padded BERT-large on the efficient backend, inference",
    "bert_training": "Padded BERT-base on the same, training",
    "llama_prefill": "Llama with repeated KV heads, prefill",
    "llama_decode": "The same, decode",
}
FOLLOWED = "torch-cudnn"  # of the kernels proposed, the one that needs nothing installed
Step = Callable[[], None]


def steps() -> Iterator[tuple[str, Step]]:
    """Each case before and after its change. Run a step before asking for the next."""
    import torch
    import transformers
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from transformers.integrations import sdpa_attention

    def model(family: str, **sizes: int) -> Any:
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16)

    def step(net: Any, tokens: Any, train: bool, backend: str = "CUDNN", **inputs: Any) -> Step:
        def run() -> None:
            held = sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION"))
            with held, torch.set_grad_enabled(train):
                states = net.train(train)(tokens, **inputs).last_hidden_state
                if train:
                    net.zero_grad()
                    states.backward(states.detach())
            if cache := inputs.get("past_key_values"):
                cache.crop(-1)

        return run

    torch.set_default_device("cuda")
    wide = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 1000}
    gpt2, text = model("gpt2", **wide), torch.randint(1000, (12, 768))
    berts = {  # with the batch, its shortest sequence and its longest
        "inference": (model("bert", intermediate_size=4096, **wide), 48, 64, 384),
        "training": (model("bert"), 32, 128, 512),
    }
    for mode, (bert, batch, shortest, n) in berts.items():
        train, padded = mode == "training", torch.randint(1000, (batch, n))
        mask = (torch.arange(n) < torch.linspace(shortest, n, batch)[:, None]).long()
        for when, attention in (("before", "eager"), ("after", "sdpa")):
            gpt2.set_attn_implementation(attention)
            yield f"gpt2_{mode}_{when}", step(gpt2, text, train, use_cache=False)
        for when, backend in (("before", "EFFICIENT"), ("after", "CUDNN")):
            yield f"bert_{mode}_{when}", step(bert, padded, train, backend, attention_mask=mask)
    llama = model("llama", vocab_size=1000, intermediate_size=1024, num_key_value_heads=8).eval()
    prompt = torch.randint(1000, (4, 4096))
    with torch.no_grad():
        cache = llama(prompt, use_cache=True).past_key_values
    for when, groups in (("before", False), ("after", True)):
        sdpa_attention.use_gqa_in_sdpa = lambda *_, groups=groups: groups
        yield f"llama_prefill_{when}", step(llama, prompt, False, use_cache=False)
        yield f"llama_decode_{when}", step(llama, prompt[:, :1], False, past_key_values=cache)


def record(folder: Path) -> None:
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    for name, step in steps():
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        with torch.profiler.profile(record_shapes=True) as profiler:
            step()
            torch.cuda.synchronize()
        with TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(f"{scratch}/trace.json")
            trace = json.loads(Path(scratch, "trace.json").read_text())
        events = [event for event in trace["traceEvents"] if event["ph"] == "X"]
        kept = {"deviceProperties": trace["deviceProperties"], "traceEvents": events}
        path = folder / f"{name}.json.gz"
        path.write_bytes(gzip.compress(json.dumps(kept).encode()))
        live, saved = iosim.judge(profiler).attention_us, iosim.judge(path).attention_us
        if not math.isclose(live, saved, rel_tol=1e-3):
            print(f"{name}: the profiler has {live} us of attention, but its trace {saved}")


def savings_us(folder: Path, case: str) -> tuple[float, float, float]:
    """The step's time before, the promised saving and the measured one."""
    before, after = (iosim.judge(folder / f"{case}_{w}.json.gz") for w in ("before", "after"))
    changes = (change for site in before.advice for change in site["changes"])
    promised = next(c for c in changes if c["algorithm"] == FOLLOWED and not c["condition"])
    return before.trace_gpu_us, promised["saving_us"], before.trace_gpu_us - after.trace_gpu_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    if options.record:
        record(options.folder)
    print("| Case | Step (µs) | Promised | Measured | Off by |\n|---|---:|---:|---:|---:|")
    for case, title in CASES.items():
        times_us = savings_us(options.folder, case)
        cells = [
            title,
            *(f"{us:,.0f}" for us in times_us),
            f"{times_us[2] / times_us[1] - 1:+z.0%}",
        ]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
