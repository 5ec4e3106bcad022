"""What a compiled kernel's instructions say: its registers, and the work in each of its loops."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple

from triton import knobs

from iosim.inspection.ir import ACCESSES, LOOPS, Block, Op, Place

_SLOWER = {"TF32": 2.0, "xf32": 2.0, "f32": 8.0}  # than 16 bits
_MOVES = {
    "LDS": "shared_read_bytes",
    "SHFL": "shared_read_bytes",
    "STS": "shared_write_bytes",
    "LDL": "spill_load_bytes",
    "STL": "spill_store_bytes",
}
_ACCESS_KINDS = {"ld.global": "LDG", "cp.async.c": "LDGSTS", "atom.global": "ATOMG"}  # PTX, SASS
_RESULT_CYCLES = 24  # of shared memory, a shuffle or an exponential


class Instruction(NamedTuple):
    name: str
    place: Place
    # For one warp: the fields of IterationWork and of Observed, with FLOPs as so many in 16 bits,
    # and loaded_bytes, spill_load_bytes and spill_store_bytes.
    work: dict[str, float]
    jump: str | None = None  # the label that it may go to


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int  # of a thread's stack
    instructions: list[Instruction]
    labels: dict[str, int]

    @property
    def matrix_instruction(self) -> str | None:
        names = Counter(one.name for one in self.instructions if "flops" in one.work)
        return names.most_common(1)[0][0] if names else None

    @property
    def cached_places(self) -> set[tuple[Place, bool]]:
        """Of the loads that go through L1, each with whether it is a plain one."""
        if any(one.name.startswith("CCTL.IV") for one in self.instructions):
            return set()  # an atomic operation that acquires empties L1
        loads = (one for one in self.instructions if one.name.startswith("LDG"))
        cached = (one for one in loads if not re.search("BYPASS|STRONG|DEPBAR", one.name))
        return {(one.place, not one.name.startswith("LDGSTS")) for one in cached}

    @property
    def answered_places(self) -> set[Place]:
        """Of the atomic operations for which L2 sends the old values back, used or not."""
        return {one.place for one in self.instructions if one.name.startswith("ATOMG")}

    def loops(self) -> list[range]:
        """Without the waits for a barrier, which spin, and the code behind the end."""
        ends = [i for i, one in enumerate(self.instructions) if one.name in ("EXIT", "s_endpgm")]
        stops = {}
        for index, one in enumerate(self.instructions[: max(ends, default=None)]):
            if one.jump in self.labels and self.labels[one.jump] < index - 4:
                stops[self.labels[one.jump]] = index + 1
        return [range(start, stop) for start, stop in sorted(stops.items())]


def read_machine_code(asm: Mapping[str, Any]) -> MachineCode:
    return _read_gcn(asm["amdgcn"]) if "amdgcn" in asm else _read_sass(asm["cubin"], asm["ptx"])


def _source_lines(ptx: str) -> dict[tuple[str, int], Iterator[int]]:
    """The true lines of global accesses, by their kind and the line that the compiler gives them.
    Newer releases of Triton count on a line for each line of their inline assembly."""
    found, given, true, is_inline = defaultdict(set), 0, 0, False
    for line in map(str.strip, ptx.splitlines()):
        if line.endswith(" inline asm"):
            is_inline, given = "begin" in line, true
        elif line.startswith(".loc\t"):
            given = int(line.split()[2])
            true = true if is_inline else given
        for word, kind in _ACCESS_KINDS.items():
            if word in line:
                found[kind, given].add(true)
    return {key: cycle(sorted(lines)) for key, lines in found.items()}


def _output_of(*command: str | Path) -> str:
    """Without its warnings: Triton 3.8's nvdisasm warns of the format of every kernel's file."""
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def _read_sass(cubin: bytes, ptx: str) -> MachineCode:
    with tempfile.TemporaryDirectory(prefix="iosim-") as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        usage = _output_of(knobs.nvidia.cuobjdump.path, "-res-usage", path)
        text = _output_of(knobs.nvidia.nvdisasm.path, "-c", "-g", "-hex", path)
    code = MachineCode(_most(r"REG:(\d+)", usage), _most(r"STACK:(\d+)", usage), [], {})
    place, scoreboards, true_lines = Place(), _Scoreboards(), _source_lines(ptx)
    for line in text.splitlines():
        if found := re.match(r'\s*//## File "(.*?)", line (\d+)', line):
            place = Place(found[1], int(found[2]))
        elif found := re.match(r"\s*/\*\w+\*/\s+(@\S+ )?(\S+)(.*);", line):
            jump = re.search(r"`\((\S+)\)", found[3]) if found[2].startswith("BRA") else None
            work = {} if found[1] == "@!PT " else _sass_work(found[2], found[3])
            lines = true_lines.get((found[2].partition(".")[0], place.line))
            own = place._replace(line=next(lines)) if lines else place
            code.instructions.append(Instruction(found[2], own, work, jump and jump[1]))
        elif found := re.match(r"\s*/\* (0x\w+) \*/", line):  # an instruction's second half
            scoreboards.issue(code.instructions[-1], int(found[1], 16) >> 41)
        elif line.endswith(":"):
            code.labels[line[:-1]] = len(code.instructions)
            scoreboards.asked.clear()
    return code


class _Scoreboards:
    """One warp on an idle SM. The compiler writes into each instruction how many cycles it stalls,
    which of six scoreboards its result sets, and which it waits for."""

    def __init__(self) -> None:
        self.now = (0, 0)  # cycles, and round trips to global memory
        self.ready = [self.now] * 8
        self.asked: dict[Place, int] = {}  # since the last label: the trip in which each line loads
        self.wide: set[int] = set()  # the trips that bring a tile, and not only a few indices

    def issue(self, instruction: Instruction, control: int) -> None:
        awaited = [ready for board, ready in enumerate(self.ready[:6]) if control >> 11 + board & 1]
        cycles, trips = map(max, zip(self.now, self.now, *awaited, strict=True))
        name, board, work = instruction.name, control >> 5 & 7, instruction.work
        arrival = trips + name.startswith(("LDG.", "ATOMG"))
        if name.startswith("LDG.") and work["loaded_bytes"] <= 128:
            # Narrow loads of one line share their sectors, so L1 serves all but the first.
            arrival = self.asked.setdefault(instruction.place, arrival)
        elif arrival > trips:
            self.wide.add(arrival)
        self.ready[board] = cycles + _RESULT_CYCLES, max(arrival, self.ready[board][1])
        cycles += control & 15
        if trips > self.now[1]:
            work["round_trips" if trips in self.wide else "index_trips"] = trips - self.now[1]
        work.update(
            cycles=cycles - self.now[0], fences=name.startswith("MEMBAR") and "CTA" not in name
        )
        self.now = cycles, trips


def _most(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)


def _sass_work(name: str, operands: str) -> dict[str, float]:
    kind, *suffixes = name.split(".")
    bits = next(
        (int(s.lstrip("US")) for s in suffixes if re.fullmatch(r"[US]?(8|16|64|128)", s)), 32
    )
    work, size = {"instructions": 1.0}, 4 * bits
    slower = 0.5 if kind[0] in "QI" else _SLOWER["TF32"] if "TF32" in suffixes else 1
    if kind.endswith("GMMA"):  # a warp has a quarter of its warpgroup's rows
        m, n, k = map(int, suffixes[0].split("x"))
        rows = n + m * bool(re.match(r"\s*\w+, gdesc", operands))  # A may be in registers
        work |= {"flops": m * n * k / 2 * slower, "shared_read_bytes": rows * k * slower / 2}
    elif kind.startswith("UTC") and kind.endswith("MMA"):  # its shape is not in the instruction
        work["flops"] = 0
    elif kind.endswith("MMA") and (shape := re.fullmatch(r"(16|8)(8)(\d+)", suffixes[0])):
        work["flops"] = 2 * int(shape[1]) * int(shape[2]) * int(shape[3]) * slower
    elif kind in ("LDSM", "STSM"):
        size = 128 * (int(suffixes[-1]) if suffixes[-1] in ("2", "4") else 1)
        work["shared_read_bytes" if kind == "LDSM" else "shared_write_bytes"] = size
    elif kind in ("LDG", "LDGSTS"):
        work["loaded_bytes"] = size
    elif kind in ("MUFU", "BAR"):
        work |= {"exponentials": 32} if kind == "MUFU" else {"barriers": 1}
    elif figure := _MOVES.get(kind):
        work[figure] = size
    return work


def _read_gcn(text: str) -> MachineCode:
    stack = _most(r"\.private_segment_fixed_size:\s+(\d+)", text)
    code, place = MachineCode(_most(r"\.vgpr_count:\s+(\d+)", text), stack, [], {}), Place()
    named = re.findall(r'\.file\s+(\d+) "(.*?)"(?: "(.*?)")?', text)
    files = {number: str(Path(folder, name)) for number, folder, name in named}
    for line in text.splitlines():
        if found := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            place = Place(files[found[1]], int(found[2]))
        elif found := re.match(r"\t([a-z]+_\w+)\s*(\S*)", line):
            jump = found[2] if "branch" in found[1] else None
            code.instructions.append(Instruction(found[1], place, _gcn_work(found[1]), jump))
        elif found := re.match(r"(\.LBB\w+):", line):
            code.labels[found[1]] = len(code.instructions)
    return code


def _gcn_work(name: str) -> dict[str, float]:
    # A wave of 64 takes twice a warp's time, and scalar instructions issue beside the others.
    work = {"instructions": 2.0 * (not name.startswith("s_")), "cycles": 4.0}
    if found := re.search(r"_[biu](\d+)|dwordx(\d)", name):
        size = (
            64 * (int(found[1]) // 8 if found[1] else 4 * int(found[2])) * (1 + ("2" in name[:9]))
        )
    else:
        size = 64 * (2 if "short" in name else 1 if "byte" in name else 4)
    if shape := re.match(r"v_mfma\w*?_(\d+)x(\d+)x(\d+)_?(\w+)", name):
        slower = 0.5 if "8" in shape[4] else _SLOWER.get(shape[4], 1)
        work["flops"] = 2 * int(shape[1]) * int(shape[2]) * int(shape[3]) * slower
    elif re.match("v_(exp|log|rcp|rsq|sqrt)_", name):
        work["exponentials"] = 64
    elif name.startswith("ds_"):
        work["shared_write_bytes" if "write" in name else "shared_read_bytes"] = size
    elif name.startswith("scratch_"):
        work["spill_store_bytes" if "store" in name else "spill_load_bytes"] = size
    elif re.match("(global|buffer)_load", name):
        work["loaded_bytes"] = size
    elif name == "s_barrier":
        work["barriers"] = 1
    return work


def executions(
    code: MachineCode, body: Block, runs: Mapping[Any, float], warps: int
) -> list[float]:
    """How often a warp of each program, summed over all programs, runs each instruction. `runs`
    says so for the IR's blocks, to which loops and source lines tie the instructions."""
    loops, counts = _matched(code, body), [0.0] * len(code.instructions)
    peeled = _peeled(code, body, loops)
    scopes: list[tuple[range, Op | None]] = [(range(len(counts)), None), *loops.items()]
    for span, loop in sorted(scopes, key=lambda scope: -len(scope[0])):
        blocks = [b for root in (loop.regions if loop else [body]) for b in _own(root, loops)]
        usual = runs.get(loop.regions[-1] if loop else body, 0.0)
        by_place: dict[Place, dict[Block, float]] = {}
        for block in blocks:
            for op in block.ops:
                by_place.setdefault(op.place, {})[block] = min(usual, runs.get(block, 0.0))
        share = 1.0
        if loop and usual:
            twins = [other for other, op in loops.items() if op is loop]
            # Of several loops for one of the source, the others take what unrolling leaves over.
            share = (span is max(twins, key=len)) / _unrolling(code, span, blocks, warps)
            if any(op.flops for block in blocks for op in block.ops):
                entries = sum(runs.get(block, 0.0) for block in body.blocks() if loop in block.ops)
                share *= max(0.0, 1 - peeled * entries / usual)
        means = {place: sum(each.values()) / len(each) for place, each in by_place.items()}
        latest = usual
        for index in span:
            latest = means.get(code.instructions[index].place, latest)
            counts[index] = latest * share
    return counts


def _peeled(code: MachineCode, body: Block, loops: Mapping[range, Op]) -> float:
    """The iterations that pipelining has taken out of each loop, to judge by their GEMMs."""
    unlooped = {op.place for block in _own(body, loops) for op in block.ops if op.flops}
    gemms = [i for i, one in enumerate(code.instructions) if "flops" in one.work]
    inside = [
        any(i in span for span in loops)
        for i in gemms
        if code.instructions[i].place not in unlooped
    ]
    return inside.count(False) / max(1, inside.count(True))


def _own(block: Block, loops: Mapping[range, Op]) -> list[Block]:
    """With the blocks within it that are in none of these loops."""
    found = [block]
    for op in block.ops:
        if op not in loops.values():
            for inner in (*op.regions * op.name.startswith("scf"), *(to for to, _ in op.targets)):
                found += _own(inner, loops)
    return found


def _matched(code: MachineCode, body: Block) -> dict[range, Op]:
    """The loop of the source for each of the machine's: the one with the most lines in common."""
    loops = [op for op in body.walk() if op.name in LOOPS]
    spans, likeness = code.loops(), {}
    for (i, span), (j, loop) in product(enumerate(spans), enumerate(loops)):
        ours = {code.instructions[index].place for index in span}
        theirs = {loop.place} | {op.place for root in loop.regions for op in root.walk()}
        if ours & theirs:
            likeness[i, j] = len(ours & theirs) / len(ours | theirs)
    # Both keep their order, so that copies of one inlined function are told apart.
    best: dict[tuple[int, int], tuple[float, list[tuple[int, int]]]] = {}
    loops_in_order = sorted(
        range(len(loops)), key=lambda j: loops[j].regions[0].arguments[:1] or [0]
    )
    for i, (rank, j) in product(range(len(spans)), enumerate(loops_in_order)):
        score, pairs = best.get((i - 1, rank - 1), (0.0, []))
        longer = [(score + likeness[i, j] ** 2, [*pairs, (i, j)])] if (i, j) in likeness else []
        options = [best.get(key, (0.0, [])) for key in ((i - 1, rank), (i, rank - 1))]
        best[i, rank] = max(options + longer, key=lambda option: option[0])
    chosen = dict(best.get((len(spans) - 1, len(loops) - 1), (0.0, []))[1])
    for i, j in sorted(likeness, key=likeness.__getitem__, reverse=True):
        chosen.setdefault(i, j)
    return {spans[i]: loops[j] for i, j in chosen.items()}


def _unrolling(code: MachineCode, span: range, blocks: list[Block], warps: int) -> int:
    """The iterations that the compiler has put in one. It unrolls no loop of GEMMs."""
    ops = [op for block in blocks for op in block.ops]
    loads = [op.type for op in ops if ACCESSES.get(op.name) == "load"]
    if not loads or any(op.flops or op.name in LOOPS for op in ops):
        return 1
    once = sum(max(kind.size_bytes / warps, 4 * kind.bits) for kind in loads)
    return max(1, round(sum(code.instructions[i].work.get("loaded_bytes", 0) for i in span) / once))
