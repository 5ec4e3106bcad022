"""The arrays that attention keeps in slow memory, under the names that every reader uses."""

from functools import lru_cache

from iosim.core.fields import ELEMENT_BYTES
from iosim.core.launch import Move, Role, Tensor
from iosim.core.problem import Problem


class Tensors:
    def __init__(
        self,
        formats: tuple[str, str, str],
        d: int,
        d_v: int,
        page_size: int | None,
        pass_: str,
        capped: bool,
    ) -> None:
        size, kv_size, out = (ELEMENT_BYTES[name] for name in formats)
        # What forward leaves for backward is an input when backward runs alone.
        roles: dict[str, Role] = {"forward": "scratch", "both": "saved", "backward": "input"}
        kept = roles[pass_]

        self.q = Tensor("Q", "query", "d", size, "input", width=d)
        self.k = Tensor("K", "key", "d", kv_size, "input", width=d, page_size=page_size)
        self.v = Tensor("V", "key", "d", kv_size, "input", width=d_v, page_size=page_size)
        result: Role = "input" if pass_ == "backward" else "output"
        self.o = Tensor("O", "query", "d", out, result, width=d_v)
        self.s = Tensor("S", "query", "key", out, kept if capped else "scratch")
        self.p = Tensor("P", "query", "key", out, kept)
        self.lse = Tensor("LSE", "query", "one", 4, kept)  # log of each row's sum of exponentials
        self.v_transposed = Tensor("Vt", "key", "d", kv_size, "scratch", width=d_v, transposed=True)
        self.page_table = Tensor("page table", "key", "pages", 4, "input", page_size=page_size)

        self.do = Tensor("dO", "query", "d", out, "input", width=d_v)
        self.dq = Tensor("dQ", "query", "d", out, "output", width=d)
        self.dk = Tensor("dK", "key", "d", out, "output", width=d)
        self.dv = Tensor("dV", "key", "d", out, "output", width=d_v)
        self.dp = Tensor("dP", "query", "key", out, "scratch", in_room_of=self.s.name)
        self.ds = Tensor("dS", "query", "key", out, "scratch")
        self.delta = Tensor("delta", "query", "one", 4, "scratch")  # each row's sum of dO * O
        self.dq_sum = Tensor("dQ_sum", "query", "d", 4, "scratch", width=d)


_tensors = lru_cache(maxsize=1024)(Tensors)


def tensors(problem: Problem) -> Tensors:
    formats = problem.dtype, problem.kv_dtype, problem.output_dtype
    return _tensors(
        formats, problem.d, problem.d_v, problem.page_size, problem.pass_, bool(problem.softcap)
    )


def partial_results(problem: Problem, parts: int, element_bytes: int = 4) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys: its normalised output, and the weight that it carries."""
    return (
        Tensor("O_part", "query", "d", element_bytes, "scratch", parts, problem.d_v),
        Tensor("LSE_part", "query", "one", 4, "scratch", parts),
    )


def gradient_parts(problem: Problem, parts: int) -> tuple[Tensor, ...]:
    """What some of the queries add to dK and dV."""
    return (
        Tensor("dK_part", "key", "d", 4, "scratch", parts, problem.d),
        Tensor("dV_part", "key", "d", 4, "scratch", parts, problem.d_v),
    )


def results(problem: Problem) -> tuple[Move, ...]:
    """The stores that end a tiled forward pass."""
    t = tensors(problem)
    return store(t.o) if problem.pass_ == "forward" else store(t.o, t.lse)


@lru_cache(maxsize=1024)
def load(*what: Tensor, sliced: bool = False) -> tuple[Move, ...]:
    return tuple(Move("load", tensor, sliced) for tensor in what)


@lru_cache(maxsize=1024)
def store(*what: Tensor, sliced: bool = False) -> tuple[Move, ...]:
    return tuple(Move("store", tensor, sliced) for tensor in what)
