"""One plan serves a range of lengths."""

import random
from dataclasses import replace

import pytest
import torch

import iosim
from iosim.algorithms import kernel_pass
from iosim.core.masks import Mask
from iosim.gpu import arrays, borrowed, sources
from iosim.gpu.arguments import Arguments, Inputs
from iosim.gpu.launch import Launcher
from iosim.prediction.cost import cost


def call(n, n_kv, heads, kv_heads, d):
    q, k = (torch.empty(1, *rows, d).half() for rows in ((heads, n), (kv_heads, n_kv)))
    iosim.torch.attention(q, k, k, causal=True)


@pytest.mark.parametrize(
    "model", [(32, 8, 128), (12, 12, 64), (8, 4, 256), (8, 1, 64), (2, 2, 128), (2, 1, 256)]
)
def test_prompts_of_any_length_compile_at_most_three_times(stand_in, model):
    stand_in.computes = False
    for n in range(40):
        call(round(2 * 1.24**n), round(2 * 1.24**n), *model)
    assert len(stand_in.builds) <= 3 and borrowed.prepared.cache_info().misses <= 5


def test_a_growing_cache_compiles_one_main_loop_with_splits_and_one_without(stand_in):
    stand_in.computes = False
    for n_kv in range(1, 20_000, 397):
        call(1, n_kv, 32, 8, 128)
    assert sum(build[0] != "combine" for build in stand_in.builds) <= 2
    assert borrowed.prepared.cache_info().misses == 7


def test_a_batch_of_tiny_sequences_and_longer_ones_compiles_three_times(stand_in):
    stand_in.computes = False
    for n in range(2, 5000, 61):
        call(n, n, 512, 128, 8)
    assert len(stand_in.builds) <= 3


def test_any_number_of_queries_over_a_cache_compiles_few_main_loops(stand_in):
    stand_in.computes = False
    for n in range(40):
        call(round(2 * 1.2**n), 9000, 32, 8, 128)
    assert sum(build[0] != "combine" for build in stand_in.builds) <= 5


def at_lengths(planned, n, n_kv, **mask):
    """The same kernels and splits."""
    problem, pass_ = replace(planned.problem, n=n, n_kv=n_kv, **mask), planned.passes[0].pass_
    launches = tuple(one._replace(domain=problem.domain) for one in planned.launches)
    one = kernel_pass(planned.kernels[0], pass_, problem, planned.gpu, planned.tiles)
    return replace(planned, problem=problem, passes=(one._replace(launches=launches),))


@pytest.mark.parametrize(
    ("n", "n_kv", "batch", "heads", "kv_heads", "d"),
    [
        (29, 29, 512, 12, 12, 64),  # sentences to embed
        (50, 50, 64, 32, 32, 128),
        (18, 32713, 4, 64, 8, 64),  # drafted tokens to check
        (29, 15016, 4, 64, 8, 128),
        (33, 62273, 1, 8, 1, 128),
        (131, 10015, 1, 28, 4, 128),  # a new turn of a conversation
        (1195, 45432, 2, 8, 1, 128),
    ],
)
def test_a_range_s_plan_is_predicted_near_the_best_one(n, n_kv, batch, heads, kv_heads, d):
    lengths = borrowed.planned_lengths(n, n_kv, batch * heads, "forward")
    shape = d, batch, heads, kv_heads, "bf16"
    request = borrowed.Request(*lengths, *shape, True, None, None, False, False, False)
    planned = borrowed.schedule_for(request, "forward", "tiled", iosim.load_gpu("h100"))
    exact = at_lengths(planned, n, n_kv)
    assert cost(exact).predicted_us < 1.4 * iosim.predict(exact.problem, "h100").predicted_us


@pytest.mark.parametrize("card", ["h100", "a100-80gb"])
def test_a_plan_launches_at_other_lengths_as_one_made_for_them(stand_in, card):
    """Every byte of the arguments, the grid, and the scratch tensors' places."""
    rng, gpu = random.Random(0), iosim.load_gpu(card)
    for _ in range(90):
        n = rng.choice((1, rng.randint(2, 64), rng.randint(65, 3000)))
        n_kv, window = rng.choice((n, rng.randint(2, 9000))), rng.choice((None, 300))
        shape = rng.choice((40, 128, 256)), rng.choice((1, 3, 40)), 8, rng.choice((2, 8)), "bf16"
        pass_ = rng.choice(("forward", "backward"))
        lengths = borrowed.planned_lengths(n, n_kv, 8 * shape[1], pass_)
        request = borrowed.Request(*lengths, *shape, True, window, None, False, False, True)
        planned = borrowed.schedule_for(request, pass_, "tiled", gpu)
        assert not sources.why_no_kernel(planned)
        exact = at_lengths(planned, n, n_kv, causal=True, window=window)
        problem = exact.problem
        band, ready = Mask(n, n_kv, True, window), borrowed.Pass(planned, False)
        places, size = ready.scratch(band)
        ends = [place[0] for place in places.values()][1:] + [size]
        for (name, (start, *strides)), end in zip(places.items(), ends, strict=False):
            (tensor,) = (t for t in exact.tensors if t.name == name)
            meta = torch.empty(arrays.shape_of(tensor, problem), device="meta")
            assert strides == [step * tensor.element_bytes for step in meta.stride()[:4]]
            assert 0 <= end - start - arrays.size_bytes(tensor, problem) < 256
        inputs = Inputs({t.name: (256, 16, 32, 48, 64) for t in exact.tensors}, 0.1, 1.0, band)
        calls = (x.pack(inputs, 0).launches for x in (ready._launcher, Launcher(exact, {})))
        for (kernel, blocks, _), (other, _, _) in zip(*calls, strict=True):
            tasks = other.launch.work_tile_count()
            assert blocks == (min(gpu.sms, tasks) if other.launch.blocks == "persistent" else tasks)
            own, right = Arguments(kernel.launch, planned.problem), Arguments(other.launch, problem)
            assert own.pack(inputs, 0, [])[1] == tasks
            assert own.pack(inputs, 0, []) == right.pack(inputs, 0, [])
