"""Masks that are written for FlexAttention, against its own `create_block_mask`."""

import subprocess
import sys

import pytest

import iosim
from iosim import InputError, Problem
from iosim.perf.visits import block_counts

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

SHAPE = {"n": 700, "d": 64, "batch": 2, "heads": 3}
STARTS, REACH = torch.tensor([0, 150, 600]), torch.tensor([[40, 300, 500], [200, 1, 700]])


def by_sum(b, h, q, kv):
    """On arrays that broadcast, this would add up the documents of all the queries."""
    return (STARTS <= q).sum() == (STARTS <= kv).sum()  # noqa: SIM300


MASKS = {
    "method": lambda b, h, q, kv: (q - kv).abs() < 200,
    "function": lambda b, h, q, kv: torch.where(kv < 300, True, q >= kv),
    "captured": lambda b, h, q, kv: abs(q - kv) < REACH[b, h],
    "scalar": by_sum,
    "joined": flex.or_masks(
        flex.and_masks(by_sum, lambda b, h, q, kv: q >= kv), lambda *i: i[3] < 4
    ),
    "nested": flex.and_masks(by_sum, lambda b, h, q, kv: q + 130 * h >= kv),
}


@pytest.mark.parametrize("name", MASKS)
def test_counts_are_those_of_create_block_mask(name):
    theirs = flex.create_block_mask(MASKS[name], 2, 3, 700, 700, device="cpu")
    blocks = int(theirs.full_kv_num_blocks.sum()), int(theirs.kv_num_blocks.sum())
    pairs = int(flex.create_mask(MASKS[name], 2, 3, 700, 700, device="cpu").sum())
    for given in ({"mask": MASKS[name]}, {"mask": theirs}, {"block_mask": theirs}):
        domain = Problem(**SHAPE, **given).normal().domain
        assert (block_counts(domain), domain.visible_pairs()) == (blocks, pairs), given


def test_only_the_axes_that_it_reads_are_evaluated():
    assert Problem(**SHAPE, mask=by_sum).domain.mask_spread == (1, 1)
    assert Problem(**SHAPE, mask=MASKS["nested"]).domain.mask_spread == (1, 3)


def test_a_block_masks_own_table_counts_beside_its_function():
    counts, columns = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    mask = flex.BlockMask.from_kv_blocks(counts, columns, mask_mod=lambda b, h, q, kv: kv % 2 == 0)
    assert Problem(256, 64, mask=mask).domain.visible_pairs() == 2 * 128 * 64
    with pytest.raises(InputError, match="BlockMask for `n=256`"):
        Problem(512, 64, mask=mask)


def test_the_shared_masks(cli, shared):
    for name, blocks in {"band": (32, 122), "prefix": (499, 32), "documents": (69, 81)}.items():
        mask = f"{shared}/inputs/tensor_masks.py:{name}"
        cost = cli("predict --n 4096 --d 64 --json --mask", mask).json
        assert (cost["full_blocks"], cost["partial_blocks"]) == blocks


SOURCE = """import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask
DOCUMENT = (torch.arange(256, device="cuda") // 100).to("cuda:0").cuda()
def same(b, h, q, kv):
    return DOCUMENT[q] == DOCUMENT[kv]
joined = and_masks(same, lambda b, h, q, kv: q >= kv)
made = create_block_mask(joined, None, None, 256, 256, device="cuda")
"""


def test_a_file_for_a_gpu_runs_without_one_and_an_error_names_its_line(cli, tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    for name in ("joined", "made"):
        flops = cli("predict --n 256 --d 64 --json --mask", f"{path}:{name}").json["flops"]
        assert flops == 256 * (2 * 5050 + 56 * 57 // 2)
    assert "in line 5 of mine.py" in cli("predict --n 300 --d 64 --mask", f"{path}:joined").error
    assert "one of: same, joined, made." in cli("predict --n 9 --d 64 --mask", f"{path}:x").error


def test_it_is_simulated():
    run = iosim.simulate(Problem(200, 16, heads=2, mask=MASKS["nested"]), "h100")
    assert run.failure is None and run.max_error is not None


def test_pytorch_is_needed_only_by_masks_that_use_it():
    code = (
        "import sys, iosim, pytest\n"
        "def flops(f): return iosim.predict(iosim.Problem(64, 16, mask=f), 'h100').flops\n"
        "assert flops(lambda b, h, q, kv: q == kv) == 4096 and 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None\n"
        "assert flops(lambda b, h, q, kv: q == kv) == 4096\n"
        "with pytest.raises(iosim.InputError, match='install PyTorch'):\n"
        "    flops(lambda b, h, q, kv: (q - kv).abs() < 2)\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
