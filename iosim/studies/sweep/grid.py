"""Every combination of some sizes, algorithms and cards, numbered but never stored."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from iosim.algorithms import canonical, with_options
from iosim.bound.formula import checked_capacity
from iosim.core.checks import MAX_SIZE
from iosim.core.fields import Selection, fields_of, of_kind
from iosim.core.launch import OPTIONS, Tiles
from iosim.core.mask_function import as_mask_function
from iosim.core.measurements import SIZE_COLUMNS
from iosim.core.problem import Problem
from iosim.errors import ConflictError, InputError, LimitError, MissingError
from iosim.formats.numbers import list_items
from iosim.gpu.cards import choose_gpu, listed
from iosim.prediction.default import OURS, default_kernel, defaults_to_ours
from iosim.prediction.predict import given_tiles

Point = Mapping[str, Any]  # one combination of a grid
MAX_ROWS = 500_000  # so that the result is still a file that iosim can read
SIZES = tuple(dict.fromkeys(("d", "d_v", "window", "n_kv", "n", *SIZE_COLUMNS)))
WORDS = ("dtype", "kv_dtype", "pass_", "linear", *of_kind("switch", "amount", "share"))
# From the slowest to change to the fastest.
AXES = ("gpu", *WORDS, *SIZES, "algorithm", *Tiles._fields, "m")
FIXED = (*of_kind("lengths", "table", "function"), "block_size")  # one value for all rows
_OPTIONAL = (
    *("window", "n_kv", "kv_heads", "kv_dtype", "warm_l2", "d_v", "page_size", "linear"),
    *fields_of(Selection),
)


@dataclass(frozen=True)
class Grid:
    axes: dict[str, Sequence[Any]]  # those of AXES that were given, in that order
    fixed: Mapping[str, Any]
    timed_cards: Set[str] = frozenset()  # by name

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One combination: the digits of `index`, with each axis as the base of one."""
        point = dict(self.fixed)
        for name, values in reversed(self.axes.items()):
            index, digit = divmod(index, len(values))
            point[name] = values[digit]
        if index:
            raise IndexError(index)
        point["algorithm"] = point["algorithm"] or self._default_kernel(point)
        return point

    def _default_kernel(self, point: Point) -> str:
        """Only ours can be timed."""
        if point["gpu"].name not in self.timed_cards:
            with suppress(InputError):  # sizes that clash, which the row will say
                return default_kernel(problem_of(point), point["gpu"])
        return OURS


def problem_of(point: Point) -> Problem:
    return Problem(**{name: point[name] for name in (*SIZES, *WORDS, *FIXED) if name in point})


def make_grid(given: Mapping[str, Any]) -> Grid:
    """Each entry is one value or several. A value that is wrong in itself is refused here, while
    values that only clash with each other make a row with an error."""
    if unknown := sorted(given.keys() - {*AXES, *OPTIONS, *FIXED, "gpu_set"}):
        known = ", ".join(AXES + OPTIONS + FIXED)
        raise InputError(f"Cannot sweep {unknown[0]}. Choose from: {known}.")
    given = {name: value for name, value in given.items() if value is not None}
    is_left_open = not given.keys() & {"algorithm", "m", *Tiles._fields, *OPTIONS}
    given = {"gpu": [None], "algorithm": OURS, **given}
    lists = {name: _values(name, given[name]) for name in AXES if name in given}
    changes = [_each_value(change) for change in listed(given.get("gpu_set"))]
    options = {name: _values(name, given[name]) for name in OPTIONS if name in given}
    check_size(math.prod(map(len, (*lists.values(), *changes, *options.values()))))
    for option, values in options.items():  # each makes more kernels, as in triton:warps=8
        names = lists["algorithm"]
        lists["algorithm"] = [with_options(name, {option: v}) for name in names for v in values]
    if changes:
        lists["gpu"] = [choose_gpu(gpu, one) for gpu in lists["gpu"] for one in product(*changes)]
    fixed = {name: given[name] for name in FIXED if name in given}
    if "mask" in fixed:
        fixed["mask"] = as_mask_function(fixed["mask"])
    if "lengths" in fixed:
        batch = Problem(d=1, **fixed)
        fixed |= {"lengths": batch.lengths, "kv_lengths": batch.kv_lengths}
    elif "n" not in lists:
        raise MissingError("n is missing. Give it as in `n=1024`.")
    if "d" not in lists:
        raise MissingError("d is missing. Give it as in `d=64`.")
    axes: dict[str, Sequence[Any]] = {name: _checked(name, lists[name]) for name in lists}
    cases = product(axes["gpu"], axes.get("dtype", [Problem(1, 1).dtype]), ["top_k" in axes])
    if is_left_open and not all(defaults_to_ours(*case) for case in cases):
        axes["algorithm"] = [None]  # each row gets its card's default
    return Grid(axes, fixed)


def _each_value(change: str) -> list[str]:
    """ "sms=1x,2x" stands for two changes."""
    name, equals, values = change.partition("=")
    return [name + equals + value for value in list_items(values, "gpu_set") or [""]]


def check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise LimitError(
            f"This sweep has more than the limit of {MAX_ROWS:,} rows: at least {rows:,}. "
            "Take larger steps, or split it into several."
        )


def _values(name: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    is_one = isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)
    values = [given] if is_one else list(islice(given, MAX_ROWS + 1))
    if not values:
        raise MissingError(f"{name} has no values. Give it one or more.", field=name)
    return values


def _checked(name: str, values: list[Any]) -> list[Any]:
    """The values in their usual spelling, each once."""
    checked = list(dict.fromkeys(_value(name, value) for value in values))
    if name == "gpu" and len({gpu.name for gpu in checked}) < len(checked):
        raise ConflictError("Two different cards have one name. Change the name in a GPU file.")
    return checked


def _value(name: str, value: Any) -> Any:
    if name == "gpu":
        return choose_gpu(value)
    if name == "algorithm":
        return canonical(value)
    if name == "m":
        return checked_capacity(value)
    if name in Tiles._fields:
        return given_tiles([value if each == name else None for each in Tiles._fields]).get(name)
    if value is None and name in _OPTIONAL:
        return None
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if name in SIZES and is_whole and 1 <= value <= MAX_SIZE:
        return int(value)
    partner = {"dtype": value} if name == "kv_dtype" else {}  # Problem words the refusal
    partner |= {"top_k": 1} if name == "overlap" else {}
    return getattr(Problem(**{"n": 1, "d": 1, **partner, name: value}), name)
