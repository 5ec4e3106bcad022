"""What one launch does with each tensor, as L2 sees it."""

from dataclasses import dataclass

from iosim.core.launch import Tensor
from iosim.perf.traffic import LaunchTraffic
from iosim.perf.visits import seen_keys

# How a launch moves a tensor.
ONCE = "once"  # outside the main loop, or as tiles of scores, which only one iteration needs.
# Gathered rows count so too: `iosim.perf.gathers` adds their repeats.
HELD = "held"  # a work tile's own tile, again at each iteration
WALKED = "walked"  # tiles of the inner axis, which the head's other work tiles walk over too


@dataclass(slots=True)
class Use:
    """To L2, an atomic add is a load and a store."""

    tensor: Tensor
    touched_bytes: int  # each byte counted once
    loads_first: bool
    pattern: str = ONCE
    loaded_bytes: int = 0
    stored_bytes: int = 0
    # HBM traffic, which iosim.perf.l2 fills in. A write counts for the launch that stored.
    read_bytes: float = 0
    write_bytes: float = 0
    unwritten_bytes: float = 0  # of a result that is still only in L2 when the call ends


def launch_uses(traffic: LaunchTraffic) -> dict[str, Use]:
    launch, domain = traffic.launch, traffic.launch.domain
    loop_start = len(launch.prologue)
    loop_stop = loop_start + len(launch.main_loop)
    uses: dict[str, Use] = {}
    for position, (move, count) in enumerate(traffic.moves):
        kind, tensor, in_loop = move.kind, move.tensor, loop_start <= position < loop_stop
        if (use := uses.get(tensor.name)) is None:
            touched = tensor.elements(domain)
            if tensor.gather:
                touched = tensor.gather.chosen_rows() * domain.kv_heads * tensor.width
            # Work tiles may load the same tile, but each has its own place for its results.
            if count < touched or (kind == "store" and not in_loop):
                touched = count
            use = uses[tensor.name] = Use(tensor, touched * tensor.element_bytes, kind != "store")
        elif in_loop and kind == "load" and use.pattern != ONCE:
            continue  # moved earlier in the same iteration, so it cannot miss
        if kind != "store":
            use.loaded_bytes += count * tensor.element_bytes
        if kind != "load":
            use.stored_bytes += count * tensor.element_bytes
        is_shared = tensor.columns not in ("key", "pages") and not tensor.per_keys
        if in_loop and is_shared and not tensor.gather:
            use.pattern = HELD if tensor.rows == launch.outer else WALKED
    if (domain.window or domain.is_irregular) and launch.skips_masked and launch.outer == "query":
        seen = seen_keys(domain)
        for use in uses.values():
            if use.pattern == WALKED:
                use.touched_bytes = seen * use.tensor.row_bytes
    return uses


class Footprint:
    """The bytes of L2 that a launch's tensors take, by pattern.

    A line that many SMs read is held in each partition. One that they write is not, since a write
    outdates the other copy. If each block walks alone, `lone_share` of its lines are held twice:
    in their home partition, and in the block's.
    """

    __slots__ = ("held", "once", "total", "walked", "walks")

    def __init__(self, uses: dict[str, Use], partitions: int, lone_share: float | None) -> None:
        once = held = walked = walks = 0.0
        for use in uses.values():
            if use.pattern == ONCE:
                once += use.touched_bytes
            elif use.pattern == HELD:
                held += use.touched_bytes
            elif use.touched_bytes:
                moved_bytes, copies = use.loaded_bytes or use.stored_bytes, 1.0
                if lone_share is not None:
                    copies += min(1, partitions - 1) * lone_share
                elif not use.stored_bytes:
                    readers = moved_bytes / use.touched_bytes
                    copies += min(partitions - 1, max(1, readers)) * (1 - 1 / readers)
                walked += use.touched_bytes * copies
                walks += moved_bytes * copies
        self.once, self.held, self.walked, self.total = once, held, walked, once + held + walked
        self.walks = walks  # `walked`, counted again for each work tile that walks it
