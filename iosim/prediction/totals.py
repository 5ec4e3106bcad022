"""What an attention call needs under any kernel, and what a schedule takes beside its transfers."""

from iosim.algorithms import indexer
from iosim.algorithms.forms import score_input
from iosim.algorithms.linear import recurrence
from iosim.algorithms.schedule import Schedule
from iosim.core.fields import ELEMENT_BYTES
from iosim.core.launch import Tensor
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu
from iosim.perf.traffic import launch_traffic, tensor_traffic
from iosim.perf.visits import seen_keys

# GEMMs of an n x n_kv matrix, half with d columns and half with d_v. Forward: QK' and PV.
# Backward: dQ, dK, dV and dP.
# Recomputing the scores is executed work, not useful work.
USEFUL_GEMMS = {"forward": 2, "backward": 4, "both": 6}
PAPER_GEMMS = {"forward": 2, "backward": 5, "both": 7}  # the FlashAttention papers count it
TFLOPS_CONVENTION = (
    "TFLOP/s count a backward pass as 2 forward passes. The FlashAttention papers count 2.5, with "
    "the recomputed scores: multiply by 1.25 to compare, or by 7/6 for both passes."
)


def useful_flops(problem: Problem) -> int:
    """GEMMs on the visible pairs, two FLOPs for each multiply-add."""
    if gather := problem.gather:
        return 2 * gather.pairs() * problem.heads * (problem.d + problem.d_v) + index_flops(problem)
    if problem.linear:
        return recurrence.useful_flops(problem)
    return USEFUL_GEMMS[problem.pass_] * problem.domain.visible_pairs() * (problem.d + problem.d_v)


def index_flops(problem: Problem) -> int:
    """Of an indexer, which scores every visible pair in fp8."""
    if not (problem.index_heads and problem.index_d):
        return 0
    return 2 * indexer.domain(problem).visible_pairs() * problem.index_heads * problem.index_d


def flops_at_peak(problem: Problem, gpu: Gpu) -> float:
    """The useful FLOPs, as so many in the call's own format."""
    saved_share = 1 - gpu.peak_tflops(problem.gemm_dtype) / gpu.peak_tflops("fp8")
    return useful_flops(problem) - index_flops(problem) * saved_share


def choice_bytes(problem: Problem) -> int:
    """What tells each query its keys: an indexer's inputs, or else the indices."""
    if problem.index_heads and problem.index_d:
        given = indexer.inputs(problem.index_heads, problem.index_d)
        return sum(tensor.stored_bytes(indexer.domain(problem)) for tensor in given)
    return 4 * problem.gather.pairs() if problem.gather else 0


def compulsory_bytes(problem: Problem, pass_: str | None = None) -> int:
    """Each operand and result once for each pass. Keys that no query sees need not be read.

    Forward reads Q, K and V and writes O. Backward reads those four and dO, and writes dQ, dK
    and dV. Each also reads the visible part of a bias, or all of a dense mask.
    """
    if problem.linear:
        return recurrence.compulsory_bytes(problem, pass_ or problem.pass_)
    domain, output_bytes = problem.domain, ELEMENT_BYTES[problem.output_dtype]
    d, d_v, pass_ = problem.d, problem.d_v, pass_ or problem.pass_
    forward = domain.queries * (d * problem.element_bytes + d_v * output_bytes)
    if gather := problem.gather:
        rows = gather.chosen_rows() * problem.kv_heads
        return forward + rows * problem.kv_width * problem.kv_element_bytes + choice_bytes(problem)
    forward += seen_keys(domain) * problem.kv_width * problem.kv_element_bytes
    if problem.forms and (added := score_input(problem)):
        scores = added.elements(domain) if problem.dense_mask else domain.visible_pairs()
        forward += scores * added.element_bytes
    backward = forward + (domain.queries + domain.keys) * (d + d_v) * output_bytes
    return {"forward": forward, "backward": backward, "both": forward + backward}[pass_]


def textbook_element_bytes(tensor: Tensor, problem: Problem) -> int:
    """The papers know one element size. An fp8 KV cache is the exception, and a recurrence."""
    is_cache = problem.linear or (tensor.role == "input" and tensor.rows == "key")
    return tensor.element_bytes if is_cache else problem.element_bytes


def textbook_bytes(schedule: Schedule) -> int:
    """The papers' two-level count."""
    total, problem = 0, schedule.problem
    for one in schedule.passes:
        for launch in one.textbook:
            for move, elements in launch_traffic(launch).moves:
                total += elements * textbook_element_bytes(move.tensor, problem)
    return total


def textbook_tensor_bytes(schedule: Schedule) -> dict[str, int]:
    """The same, by tensor."""
    return {
        name: (moved.loaded_elements + moved.stored_elements)
        * textbook_element_bytes(moved.tensor, schedule.problem)
        for name, moved in tensor_traffic(schedule.textbook).items()
    }


def peak_memory_bytes(schedule: Schedule) -> int:
    """Inputs, outputs and what is saved for backward, with the scratch of the larger pass. A part
    of a mixed batch has partial results for its own sequences alone."""
    whole = schedule.problem.domain
    sizes_bytes: dict[str, dict[str, int]] = {"kept": {}, "forward": {}, "backward": {}}
    for one in schedule.passes:
        for launch in one.launches:
            for _, t, _ in launch.moves:
                held = sizes_bytes[one.pass_ if t.role == "scratch" else "kept"]
                is_own = t.parts > 1 or one.stands_alone or one.problem.linear
                size = t.stored_bytes(launch.domain if is_own else whole)
                if size > held.get(t.name, 0):
                    held[t.name] = size
    kept, forward, backward = map(sum, map(dict.values, sizes_bytes.values()))
    return kept + max(forward, backward)
