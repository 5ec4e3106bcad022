"""The CUDA source and the macros that each launch is compiled from. Needs neither GPU nor CuPy."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from iosim.algorithms import first_pass, lookup, members, unbuilt
from iosim.algorithms.layout import MAX_KERNEL_DEPTH, depth, depths, padded, page_box, wgmma_depths
from iosim.algorithms.linear.recurrence import rule_of
from iosim.algorithms.schedule import Schedule
from iosim.algorithms.tensors import tensors
from iosim.core.launch import Launch
from iosim.core.problem import Problem
from iosim.errors import InputError
from iosim.gpu.device import why_too_old
from iosim.gpu.reached import reached
from iosim.prediction.planner import plan

Defines = dict[str, int]

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the kernels inside the package, and a checkout beside it.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

ABLATIONS = ("COALESCING", "DOUBLE_BUFFERING", "SHUFFLES", "RUNNING_MAX")
MAX_BLOCKS = 2**31 - 1  # the longest grid
COUNTERS = 2**15  # of each persistent kernel: see launch.py
_WIDE_VALUES = (384, 512)  # two halves of whole panels


@cache
def files(name: str) -> dict[str, str]:
    """The text of a file in kernels/, and of everything that it includes."""
    text = (KERNELS / name).read_text(encoding="utf-8")
    found = {name: text}
    for header in re.findall(r'^#include "(.+)"', text, flags=re.MULTILINE):
        found |= files(header)
    return found


def build_hash(kernel: str, macros: Defines) -> str:
    """Follows the code that this build reaches and the macros that it names, and nothing else."""
    switches = tuple((name, macros[name]) for name in _in_directives(kernel) if name in macros)
    code, said = _reached(kernel, switches)
    return _digest((code, sorted(item for item in macros.items() if item[0] in said)))


@cache
def _in_directives(kernel: str) -> list[str]:
    text = "\n".join(files(f"{kernel}.cu").values())
    return sorted({*re.findall(r"\w+", " ".join(re.findall(r"#\s*(?:el)?if\b.*", text)))})


@cache
def _reached(kernel: str, switches: tuple[tuple[str, int], ...]) -> tuple[str, set[str]]:
    code, said = reached(f"{kernel}.cu", files(f"{kernel}.cu"), dict(switches))
    return _digest(code), said


def kernel_hash(schedule: Schedule) -> str:
    """Identifies what a schedule runs: each launch's build, threads and shared memory."""
    builds = ((s.kernel, s.block, defines(s, schedule.problem)) for s in schedule.launches)
    return _digest([(build_hash(k, macros), b.threads, b.shared_bytes) for k, b, macros in builds])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def defines(launch: Launch, problem: Problem) -> Defines:
    """The macros that the headers in kernels/ describe."""
    block = launch.block
    widths = wgmma_depths(problem) if block.instruction == "wgmma" else depths(problem)
    page_table = tensors(problem).page_table
    stored = (move.tensor for move in launch.epilogue)
    # The forward pass's partial outputs, and its one number for each query: a log-sum-exp.
    is_forward = launch.pass_ == "forward"
    moved = (*(move.tensor for move in launch.moves), *launch.joined)
    partials = (t for t in moved if t.parts > 1 and t.columns == "d" and is_forward)
    return {
        "BF16": int(problem.dtype == "bf16"),
        "FP8": int(problem.dtype == "fp8"),
        "KV_BYTES": problem.kv_element_bytes,
        "HEAD_DIM": problem.d,
        "VALUE_DIM": problem.d_v,
        "D": widths[0],
        "D_V": widths[1],
        "V_TRANSPOSED": int(any(move.tensor.transposed for move in launch.main_loop)),
        "LATENT": int(problem.latent),
        "PAGE_SIZE": problem.page_size or 0,
        "PAGES_PER_TILE": page_table.pages_per_tile(launch.tile_k) if launch.main_loop else 1,
        "PAGE_BOX": page_box(problem, launch.tile_k) if launch.main_loop else 1,
        "TILE_Q": launch.tile_q if launch.main_loop or launch.outer == "query" else 1,
        "TILE_K": launch.tile_k if launch.main_loop or launch.outer == "key" else 1,
        "THREADS": block.threads,
        "MIN_BLOCKS": max(1, min(65536 // block.registers, 1024) // block.threads),
        "STAGES": block.pipeline_stages,
        "SHARED_BYTES": block.shared_bytes,
        "KEY_OUTER": int(launch.outer == "key"),
        "SKIPS_MASKED": int(launch.skips_masked),
        "REVERSED": int(launch.loop_reversed),
        "LISTED": int(bool(problem.lengths)),
        "SLICES": launch.slices(),
        "SLICE_WIDTH": launch.slice_width or depth(problem),
        "HEADS_PER_TILE": launch.heads_per_tile,
        "MASK_BLOCK": problem.block_mask.size if problem.block_mask and not problem.mask else 0,
        "MASK_FUNCTION": int(problem.mask is not None),
        "SOFTCAP": int(problem.softcap is not None),
        "ALIBI": int(problem.alibi),
        "SINKS": int(problem.sinks),
        "SPLIT": int(launch.splits > 1),
        "JOINED": int(bool(launch.joined)),
        "LEADS": int(launch.leads),
        "OVERLAPS": int(launch.overlaps),
        "STORES_BY_TMA": int(block.stores_by_tma),
        "PART_BYTES": next((t.element_bytes for t in partials), 4),
        "PART_GROUPS": launch.part_groups,
        "STORES_LSE": int(is_forward and any(t.columns == "one" for t in stored)),
        "SCALED": int(launch.compute in ("scores", "scaled_product")),
        "COUNTERS": COUNTERS,
        "TALLY": 0,
        "RANGES": 0,
        **{f"WITHOUT_{name}": 0 for name in ABLATIONS},
        **(_of_a_recurrence(launch, problem) if problem.linear else {}),
    }


def _of_a_recurrence(launch: Launch, problem: Problem) -> Defines:
    """The macros of kernels/linear.cuh."""
    rule, moved = rule_of(problem), {move.tensor.name for move in launch.main_loop}
    switches = {
        "DECAYS": rule.decays,
        "DELTA": rule.delta,
        "READS_STATE": any(move.tensor.name == "state" for move in launch.prologue),
        "OUTPUTS": "O" in moved,
        "SNAPSHOTS": "chunk states" in moved,
        "TRANSITION": launch.compute == "transitions",
        "USES_WGMMA": launch.block.instruction == "wgmma",
    }
    return {"D": padded(problem.d), **{name: int(on) for name, on in switches.items()}}


def why_no_kernel(schedule: Schedule) -> str | None:
    """Why this schedule can be counted and predicted but not run, if that is so."""
    problem, gpu = schedule.problem, schedule.gpu
    if not schedule.runnable:
        return f"{schedule.algorithm} describes other people's kernels, which iosim does not run."
    if note := unbuilt(schedule):
        return str(note)
    if reason := why_too_old(gpu.name, gpu.compute_capability):
        return reason
    widest = problem.d if problem.linear else max(problem.d, problem.d_v)
    if widest > MAX_KERNEL_DEPTH and not problem.latent:
        return f"The kernels take d up to {MAX_KERNEL_DEPTH}, unless V is a view of K (`latent`)."
    if problem.latent and problem.d_v > MAX_KERNEL_DEPTH and problem.d_v not in _WIDE_VALUES:
        return f"The kernels take a latent V of 384 or 512 columns, or up to {MAX_KERNEL_DEPTH}."
    if any(launch.block.shared_bytes > gpu.shared_bytes_per_block for launch in schedule.launches):
        return f"A block needs more shared memory than {gpu.name} has."
    if problem.dtype == "fp32":
        return "The kernels take fp16, bf16 and fp8, not fp32."
    if problem.kv_dtype == "fp8" and problem.pass_ != "forward":
        return "The backward kernels take fp16 and bf16, not fp8."
    if problem.kv_dtype == "fp8" and (problem.d_v != problem.d or problem.latent):
        return "The fp8 kernels take a V of its own, as wide as K."
    if problem.dtype == "fp8" and problem.page_size:
        return "A paged cache in fp8 needs queries in fp16 or bf16."
    for one in schedule.passes if problem.kv_dtype == "fp8" else ():
        if problem.dtype not in one.kernel.method(one.pass_).over_fp8_cache:
            if problem.dtype == "fp8":
                return "Only flash3, on Hopper, has a kernel for fp8 queries."
            return "Only decode has a kernel for an fp8 KV cache."
    if any(launch.work_tile_count() > MAX_BLOCKS for launch in schedule.launches):
        return f"It takes more thread blocks than the {MAX_BLOCKS:,} that one launch can have."
    return None


def with_a_kernel(schedule: Schedule, asked: str) -> Schedule:
    """The plan for `asked`. If that can only be predicted, its first other member that can run."""
    problem, gpu = schedule.problem, schedule.gpu
    if why_no_kernel(schedule):
        for member in members(lookup(asked), problem, gpu, first_pass(problem), every=True):
            with suppress(InputError):
                if not why_no_kernel(other := plan(problem, gpu, member.name)):
                    return other
    return schedule
