"""How the order of blocks among dies, each with an L2 of its own, changes what those fetch."""

from iosim.algorithms.schedule import Schedule
from iosim.prediction.cost import Cost, cost
from iosim.render.terminal import size

ORDERS = {"in_turn": "blocks go to the dies in turn", "by_head": "a KV head keeps to one die"}


def in_each_order(schedule: Schedule) -> dict[str, Schedule]:
    """By the keys of ORDERS. Empty on a card whose L2 is its last cache, or is in one piece."""
    if schedule.gpu.dies == 1:
        return {}

    def ordered(by_head: bool) -> Schedule:
        return schedule.with_each_launch(lambda one: one._replace(heads_by_partition=by_head))

    return {name: ordered(name == "by_head") for name in ORDERS}


def remarks(own: Cost) -> list[str]:
    if not (orders := in_each_order(own.schedule)):
        return []
    domain, dies = own.schedule.problem.domain, own.gpu.dies
    fetched = (f"{size(cost(one).l2_miss_bytes)} if {ORDERS[name]}" for name, one in orders.items())
    text = f"Each of the {dies} dies has its own L2. Together they fetch {', and '.join(fetched)}"
    text += ", which leaves dies idle." if domain.batch * domain.kv_heads < dies else "."
    return [text]
