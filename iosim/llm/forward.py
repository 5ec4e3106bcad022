"""One forward pass of a serving engine, layer by layer, as one of its GPUs sees it.

The kernels are fused, and follow one another as in a CUDA graph. Only a shared expert overlaps
other work, and that hides its launches alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from iosim.algorithms import lookup
from iosim.algorithms.limits import limit_notes
from iosim.algorithms.linear.recurrence import with_state_of
from iosim.algorithms.top_k import as_decode
from iosim.core.checks import MAX_SIZE
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem
from iosim.errors import Note
from iosim.hardware.datasheet import Gpu
from iosim.llm import cache
from iosim.llm.architecture import Attention, Format, Layer, Matrix, Mlp, Model, Scan
from iosim.llm.engines import ASSUMED, Engine
from iosim.llm.operations import (
    ELEMENT_BYTES,
    Timeline,
    experts_visited,
    gemm_tflops,
    in_card_format,
    scan_problem,
    sequence_problem,
)
from iosim.llm.serving import Serving
from iosim.llm.sharding import cut
from iosim.parallel import links
from iosim.perf.plan import Plan, Transfer
from iosim.prediction.cost import Cost, cost
from iosim.prediction.planner import plan
from iosim.prediction.predict import cached_cost

# Kernels beside a block's GEMMs.
_INDEXER_KERNELS = 3  # norm and rotation, quantizing, the cache write
_COMPRESSOR_KERNELS = 3  # pooling, norm and rotation, the cache write
_HYPER_CONNECTION_KERNELS = 3  # the weights of the streams, Sinkhorn's iteration, the mixing
_ROUTING_KERNELS = 3  # top-k, sorting tokens by expert, summing their results
_MIXER_KERNELS = 3  # convolution, gates, norm
_SCAN_KERNEL = "fla-sglang"  # vLLM and SGLang have much the same copy
_STAND_IN = "vllm"  # the description that reaches over the most cards and calls
_SCAN_CHUNK = 64  # a scan of no known rule writes and reads the state once for so many tokens


def arithmetic_speedup(arithmetic: str, gpu: Gpu) -> float | None:
    """Over 16 bits. None if the card lacks it, so that the weights are widened to 16 bits."""
    tflops = {
        "fp8": gpu.fp8_tensor_tflops,
        "mxfp8": gpu.fp4_tensor_tflops and gpu.fp8_tensor_tflops,
        "fp4": gpu.fp4_tensor_tflops,
        "int8": "int8" in gpu.architecture.features and 2 * gpu.fp16_tensor_tflops,
    }.get(arithmetic)
    return tflops / gpu.fp16_tensor_tflops if tflops else None


def is_widened(stored: Format, gpu: Gpu) -> bool:
    return stored.bits < 16 and not arithmetic_speedup(stored.arithmetic, gpu)


class Forward(Timeline):
    """`batch` sequences each take `n` new tokens, and then hold `context`."""

    def __init__(
        self, model: Model, gpu: Gpu, serving: Serving, engine: Engine, batch: int, context: int
    ) -> None:
        super().__init__(gpu)
        self.model, self.serving, self.engine = model, serving, engine
        self.batch, self.context = batch, context
        self.own_batch = math.ceil(batch / serving.replicas)
        self.n_source = cache.source_length(model, serving.prompt_tokens)
        self.kernels = 0.0
        self.steps = 1
        self.least_us = 0.0  # of the GEMMs, attention and transfers, at the datasheet's peaks
        self.line_rate_us: dict[str, float] = defaultdict(float)  # the least time on each link
        self._hides_launches = False

    def launches(self, part: str, count: float) -> None:
        self.kernels += count
        if not self._hides_launches:
            self.add("launches", "kernel launches", count * self.engine.constants.launch_us)

    def transfer(self, part: str, transfers: Iterable[Transfer], calls: float = 1) -> None:
        """Engines have their own kernels for small collectives, with less latency than NCCL's."""
        for each in transfers:
            latency_us = each.latency_us * self.engine.constants.collective_share
            self.plan.append(Plan(part, [each._replace(latency_us=latency_us).times(calls)]))
            self.line_rate_us[each.link] += calls * each.least_us
            self.least_us += calls * each.least_us

    def layers(self, stack: tuple[Layer, ...], n: int) -> None:
        """Tokens beyond the engine's chunk take further steps, each through all the weights."""
        ranks, width = self.serving.ranks, self.model.width
        self.steps = ceil_div(self.own_batch * n, self.engine.chunk_tokens) if n > 1 else 1
        tokens = self.own_batch * n / self.steps
        blocks: Counter[Attention] = Counter()
        for layer, repeats in Counter(stack).items():
            calls = repeats * self.steps
            # A norm reads the stream and the last block's result, and writes their sum and its own.
            kernels = 1 + _HYPER_CONNECTION_KERNELS * (self.model.streams > 1)
            self._pass(2 * (1 + self.model.streams) * width * tokens, kernels, calls * layer.blocks)
            summed = links.all_reduce(self.gpu, ranks, tokens * width * ELEMENT_BYTES)
            self.transfer("links", summed, calls * layer.blocks)
            for block in layer.attention:
                if self.n_source or not block.cross:
                    blocks[block._replace(projections=())] += repeats
                    self._gemms(block.projections, tokens, calls)
            if layer.recurrent:
                self._mixer(layer, n, repeats)
            for matrix in layer.others:
                self._gemms((matrix,), tokens, calls)
            for mlp in layer.mlps:
                if mlp.experts > 1:
                    self._experts(mlp, tokens, calls)
                else:
                    self._mlp(mlp, tokens, calls)
        for block, repeats in blocks.items():
            self._attention(cache.on_one_rank(block, ranks), n, repeats)

    def sample(self) -> None:
        """Only each sequence's last token needs logits. The ranks gather them."""
        for matrix in self.model.head:
            self._gemms((matrix,), self.own_batch, 1)
        logit_bytes = self.own_batch * self.model.head[-1].outputs * ELEMENT_BYTES
        self.transfer("links", links.all_to_all(self.gpu, self.serving.ranks, logit_bytes))
        self.add("host", "the host", self.engine.constants.step_us)

    def _pass(self, elements: float, kernels: float, calls: float) -> None:
        self.stream("elementwise", calls * elements * ELEMENT_BYTES, calls * kernels)

    def _gemms(self, matrices: tuple[Matrix, ...], rows: float, calls: int) -> None:
        """A block's matrices, of which the last makes its result."""
        for matrix in _cut_for_one_rank(matrices, self.serving.ranks):
            self._multiply(matrix, rows, calls, 1, self.engine.constants.weight_cost)

    def _multiply(
        self,
        matrix: Matrix,
        rows: float,
        calls: int,
        copies: float,
        read_cost: float,
        flop_cost: float = 1,
    ) -> None:
        """The costs say how much longer than in the roofline the reads and the arithmetic take."""
        gpu, weight_bytes = self.gpu, copies * matrix.stored_bytes
        narrow = arithmetic_speedup(matrix.format.arithmetic, gpu)
        speedup = narrow * ASSUMED["narrow_gemm_efficiency"] if narrow else 1
        if narrow and matrix.format.arithmetic == "fp4":  # the kernel before it can make 8 bits
            self._pass(1.25 * rows * matrix.inputs, 1, calls)
        self.gemm(rows, matrix, calls, weight_bytes, speedup=speedup)
        flops = 2 * rows * matrix.parameters
        read_us = weight_bytes / gpu.calibration.hbm_read_gb_per_s / 1e3
        arithmetic_us = flops / (gemm_tflops(gpu) * speedup) / 1e6
        self.add("products", "HBM: weights", calls * (read_cost - 1) * read_us)
        self.add("products", "tensor cores", calls * (flop_cost - 1) * arithmetic_us)
        peak_tflops = gpu.fp16_tensor_tflops * (narrow or 1)
        self.least_us += calls * max(
            flops / peak_tflops / 1e6, weight_bytes / gpu.hbm_gb_per_s / 1e3
        )

    def _mlp(self, mlp: Mlp, tokens: float, calls: int) -> None:
        self._hides_launches = mlp.role == "shared"
        self._gemms(mlp.matrices, tokens, calls)
        self._pass((2 + mlp.gated) * tokens * mlp.inner / self.serving.ranks, 1, calls)
        self._hides_launches = False

    def _experts(self, mlp: Mlp, tokens: float, calls: int) -> None:
        """A tensor-parallel group has its tokens on every GPU, and its all-reduce sums the experts'
        results. Only between groups do tokens travel to their experts and back."""
        gpus, expert_ranks = self.serving.gpus, self.serving.expert_ranks
        constants = self.engine.constants
        if any(is_widened(stored, self.gpu) for stored in mlp.formats):
            self.add("products", "HBM: weights", calls * constants.unpack_us)
        all_groups_tokens = tokens * self.batch / self.own_batch
        # Some rank has more than its share, but whole experts are also read faster than slices:
        # measured servers are no slower with them.
        rows = all_groups_tokens * mlp.active / expert_ranks
        copies = max(1, experts_visited(mlp, all_groups_tokens) / expert_ranks)
        small = min(1, ASSUMED["small_expert"] / mlp.inner)
        flop_cost = 1 + (constants.expert_flop_cost - 1) * small
        for matrix in _cut_for_one_rank(mlp.matrices, gpus // expert_ranks):
            self._multiply(matrix, rows, calls, copies, constants.expert_cost, flop_cost)
        moved = rows * ((2 + mlp.gated) * mlp.inner * expert_ranks / gpus + mlp.width)
        self._pass(moved, 1 + _ROUTING_KERNELS, calls)
        if self.serving.replicas > 1:
            sent_bytes = tokens * mlp.active * mlp.width * ELEMENT_BYTES / self.serving.ranks
            self.transfer("links", links.all_to_all(self.gpu, expert_ranks, sent_bytes), 2 * calls)

    def _mixer(self, layer: Layer, n: int, repeats: int) -> None:
        tokens, calls = self.own_batch * n / self.steps, repeats * self.steps
        ranks = self.serving.ranks
        self._gemms(layer.recurrent, tokens, calls)
        elements = tokens * layer.recurrent[0].outputs / ranks
        if layer.scan:  # all that is left of the state is the convolution's last inputs
            self._pass(3 * elements, _MIXER_KERNELS, calls)
            visits, left_bytes = (
                self.own_batch,
                self._scan(layer.scan, layer.state_bytes, n, repeats),
            )
        else:
            self._pass(4 * elements, _MIXER_KERNELS + 1, calls)
            visits, left_bytes = self.own_batch * math.ceil(n / _SCAN_CHUNK), layer.state_bytes
        moved_bytes = repeats * 2 * visits * left_bytes / ranks
        self.add("state", "HBM: state", moved_bytes / self.gpu.calibration.hbm_copy_gb_per_s / 1e3)
        self.least_us += moved_bytes / self.gpu.hbm_gb_per_s / 1e3

    def _scan(self, scan: Scan, state_bytes: int, n: int, repeats: int) -> int:
        """A call has the sequences of one step, or a piece of a long one. Returns those of
        `state_bytes` that are not the recurrence's."""
        most, asked = self.engine.chunk_tokens, self.serving.algorithm
        batch = max(1, min(self.own_batch, most // n)) if n > 1 else self.own_batch
        pieces, elements = ceil_div(n, most), scan.heads * scan.d * scan.d_v
        problem = scan_problem(scan, self.serving.ranks, batch, ceil_div(n, pieces))
        kernel = asked if asked and "linear" in lookup(asked).instead else _SCAN_KERNEL
        element_bytes = 4 if state_bytes >= 4 * elements else 2
        one = _scan_cost(in_card_format(problem, self.gpu), self.gpu, kernel, element_bytes)
        calls = repeats * pieces * self.own_batch / batch
        self.scan(one, calls)
        self.least_us += calls * one.roofline_us
        self.kernels += repeats * self.steps  # the host starts them with one call
        self.notes |= dict.fromkeys(note for note in one.notes if note.kind == "unbuilt")
        return max(0, state_bytes - element_bytes * elements)

    def _attention(self, block: Attention, n: int, repeats: int) -> None:
        """A call has the sequences of one step. A prompt in several chunks is timed as one call."""
        rotary = self.model.style.rotary
        batch = self.own_batch
        if n == 1:
            n_kv = self.n_source if block.cross else cache.entries_read(block, self.context)
            problem = _decode_problem(block, batch, n_kv, self.serving.kv_bits)
        else:
            batch = max(1, min(batch, self.engine.chunk_tokens // n))
            problem = sequence_problem(block, batch, n, self.n_source)
        # A prompt in which no query has a choice gets the usual kernel.
        if block.selected and (n == 1 or cache.entries_read(block, n) < cache.entries(block, n)):
            problem = _top_k_problem(block, problem, self.context)
        one = self._cost(in_card_format(problem, self.gpu))
        calls = repeats * self.own_batch / batch
        self.attention(one, calls)
        self.least_us += calls * one.roofline_us
        self.kernels += repeats * self.steps * (3 if problem.index_d else 1)
        # Engines make an indexer's scores in pieces that fit.
        if one.peak_memory_bytes > self.gpu.hbm_bytes and not problem.index_d:
            text = "One layer's attention call needs more memory than the card has."
            self.notes[Note(text, "does_not_fit")] = None
        writes = block.keeps_cache and not one.append_us
        rotated = (block.heads + block.kv_heads) * block.head_dim * rotary
        moved = 2 * self.own_batch * n * (rotated + cache.entry_elements(block) * writes)
        kernels = rotary + writes + _COMPRESSOR_KERNELS * bool(block.compression)
        self._pass(moved / self.steps, kernels, repeats * self.steps)
        if block.indexer:
            self.launches("attention", repeats * self.steps * _INDEXER_KERNELS)

    def _cost(self, problem: Problem) -> Cost:
        """With the user's kernel, else the engine's first that is described for such a call. The
        other layers have been through L2 since the last call, so it is cold."""
        style, engine, gpu = self.model.style, self.engine, self.gpu
        problem = replace(problem, softcap=style.softcap, sinks=style.sinks, warm_l2=False)
        if self.serving.algorithm:
            one = cached_cost(problem, gpu, self.serving.algorithm)
            self.notes |= dict.fromkeys(note for note in one.notes if note.kind != "assumed")
            return one
        paged = replace(problem, page_size=engine.page_size)
        is_passed_over = (
            problem.n == 1 and problem.kv_dtype != "fp8" and not engine.top_k_in_16_bit_decode
        )
        first = engine.top_k_kernels if problem.top_k and not is_passed_over else ()
        for kernel in map(lookup, (*first, *engine.kernels)):
            seen = as_decode(paged, kernel) if problem.top_k else paged
            if not limit_notes(kernel, kernel.as_run(seen, gpu), gpu):
                one = cached_cost(paged, gpu, kernel.name)
                self.notes |= dict.fromkeys(note for note in one.notes if note.kind == "unfitted")
                return one
        stand_in = gpu.architecture.library or _STAND_IN
        text = (
            f"iosim has no description of the kernel that {engine.title} runs for some of this "
            f"attention on this card. {stand_in} stands in."
        )
        self.notes[Note(text, "unfitted")] = None
        return cached_cost(paged, gpu, stand_in)


def _cut_for_one_rank(matrices: tuple[Matrix, ...], ranks: int) -> list[Matrix]:
    """One rank's part of each GEMM. All but the last are cut by their outputs, and those of them
    that read the same input are multiplied as one."""
    *first, last = cut(matrices, ranks)
    outputs: Counter[Matrix] = Counter()
    for matrix in first:
        outputs[Matrix(matrix.inputs, 0, format=matrix.format)] += matrix.outputs
    return [*(matrix._replace(outputs=count) for matrix, count in outputs.items()), last]


def _decode_problem(block: Attention, batch: int, n_kv: int, kv_bits: int) -> Problem:
    """One query a head over the cache. A latent is read as it is, by all the heads."""
    return Problem(
        1,
        **block.widths(absorbed=True),
        n_kv=min(MAX_SIZE, n_kv),
        batch=batch,
        heads=block.heads,
        dtype="bf16",
        kv_dtype="bf16" if kv_bits == 16 else "fp8",
    )


def _top_k_problem(block: Attention, dense: Problem, context: int) -> Problem:
    """The same queries, on the entries that they select, and their window. Compressed entries grow
    more slowly than the queries, so each query is given the mean number of them."""
    is_causal = dense.causal and not block.compression
    seen = context if is_causal else context - (dense.n - 1) // 2
    return Problem(
        dense.n,
        **block.widths(absorbed=True),
        n_kv=min(MAX_SIZE, cache.entries(block, seen)),
        batch=dense.batch,
        heads=block.heads,
        causal=is_causal,
        dtype=dense.dtype,
        kv_dtype=dense.kv_dtype,
        top_k=(block.selected or 0) + (block.window or 0),
        index_heads=block.indexer.heads if block.indexer else None,
        index_d=block.indexer.head_dim if block.indexer else None,
    )


@lru_cache(maxsize=64)
def _scan_cost(problem: Problem, gpu: Gpu, kernel: str, element_bytes: int) -> Cost:
    schedule = plan(problem, gpu, kernel)
    return cost(schedule.with_each_launch(lambda launch: with_state_of(element_bytes, launch)))
