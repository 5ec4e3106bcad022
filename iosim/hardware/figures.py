"""A card's published figures, and what follows when one of them is changed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from iosim.errors import ConflictError, InputError, MissingError
from iosim.hardware.architecture import Architecture, Cache


@dataclass(frozen=True)
class Datasheet:
    """A card's published figures. Tensor rates are dense, with fp32 accumulation."""

    name: str
    architecture: Architecture = field(hash=False, repr=False)
    compute_capability: tuple[int, ...]  # empty, unless CUDA runs on it
    sms: int
    boost_mhz: float
    fp32_tflops: float
    fp16_tensor_tflops: float
    fp8_tensor_tflops: float | None
    hbm_bytes: int
    hbm_gb_per_s: float
    l2_bytes: int
    shared_bytes_per_sm: int
    shared_bytes_per_block: int  # the limit that a kernel can opt in to
    registers_per_sm: int
    max_threads_per_sm: int
    power_w: float | None = field(default=None, kw_only=True)  # the board's limit
    # Links, in one direction. "NVLink" stands for any maker's `Architecture.peer_link`.
    host_gb_per_s: float | None = field(default=None, kw_only=True)
    nvlink_gb_per_s: float | None = field(default=None, kw_only=True)
    nvlink_gpus: int | None = field(default=None, kw_only=True)  # that NVLink joins
    node_gpus: int | None = field(default=None, kw_only=True)
    network_gb_per_s: float | None = field(default=None, kw_only=True)  # for each GPU
    fp4_tensor_tflops: float | None = field(default=None, kw_only=True)
    memory_mhz: float | None = field(default=None, kw_only=True)  # tells twins apart in a profile

    def peak_tflops(self, dtype: str) -> float:
        """A card without fp8 converts it to 16 bits. TF32 has half their rate."""
        if dtype == "tf32" and dtype not in self.architecture.lacks:
            return self.fp16_tensor_tflops / 2
        if dtype in ("fp32", "tf32"):
            return self.fp32_tflops
        return (dtype == "fp8" and self.fp8_tensor_tflops) or self.fp16_tensor_tflops

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        """From L2 outward. A level that is no larger than L2 keeps nothing more from HBM."""
        l2, *outer = self.architecture.caches
        larger = [level for level in outer if level.size_bytes > self.l2_bytes]
        return l2._replace(size_bytes=self.l2_bytes), *larger

    @cached_property
    def last_cache(self) -> Cache:
        """What misses here reaches HBM."""
        return self.caches[-1]

    @property
    def dies(self) -> int:
        """That have an L2 each, with a cache behind them. The parts of a last cache share lines."""
        return self.caches[0].partitions if len(self.caches) > 1 else 1

    @cached_property
    def scheduler_threads(self) -> int:
        """Those of one warp for each of an SM's schedulers."""
        return self.architecture.warp_threads * self.architecture.schedulers

    @cached_property
    def reserved_shared_bytes(self) -> int:
        """What the driver takes for each block."""
        spare_bytes = self.shared_bytes_per_sm - self.shared_bytes_per_block
        return min(self.architecture.reserved_shared_bytes, spare_bytes)

    @property
    def reported_version(self) -> tuple[int, ...]:
        """What a profile gives as its compute capability: 9.4 for gfx942."""
        target = re.fullmatch(r"gfx(\d+)(\d)\w", self.architecture.compile_target)
        return tuple(map(int, target.groups())) if target else self.compute_capability

    @property
    def capability_name(self) -> str:
        """As in "8.9"."""
        return ".".join(map(str, self.compute_capability))


FIGURES = tuple(figure.name for figure in fields(Datasheet))[2:]
# Those that a file need not have, and that do not tell one card from another.
OPTIONAL = tuple(figure.name for figure in fields(Datasheet) if figure.kw_only)
DEFAULTS = {"fp8_tensor_tflops": None, "registers_per_sm": 65536, "max_threads_per_sm": 2048}
DEFAULTS |= dict.fromkeys(OPTIONAL)
RANGES = {  # wide enough for any card, and narrow enough to catch a wrong unit
    "sms": (1, 2**14),
    "boost_mhz": (10.0, 1e5),
    "fp32_tflops": (1e-3, 1e6),
    "fp16_tensor_tflops": (1e-3, 1e7),
    "fp8_tensor_tflops": (1e-3, 1e7),
    "hbm_bytes": (2**20, 2**50),
    "hbm_gb_per_s": (1.0, 1e7),
    "l2_bytes": (2**14, 2**40),
    "shared_bytes_per_sm": (2**10, 2**32),
    "shared_bytes_per_block": (2**10, 2**32),
    "registers_per_sm": (2**10, 2**26),
    "max_threads_per_sm": (128, 2**16),
    "power_w": (1.0, 1e7),
    "host_gb_per_s": (0.01, 1e6),
    "nvlink_gb_per_s": (0.01, 1e6),
    "nvlink_gpus": (1, 2**14),
    "node_gpus": (1, 2**14),
    "network_gb_per_s": (0.01, 1e6),
    "fp4_tensor_tflops": (1e-3, 1e8),
    "memory_mhz": (10.0, 1e6),
}


def read_figures(table: Mapping[str, Any]) -> dict[str, Any]:
    """From a table that `schema.check_card` passes."""
    given = {name: type(low)(table[name]) for name, (low, _) in RANGES.items() if table.get(name)}
    figures: dict[str, Any] = DEFAULTS | given
    if missing := next((name for name in RANGES if name not in figures), None):
        raise MissingError(f"{missing} is missing. Add it.", field=missing)
    stated = table.get("compute_capability")
    figures["compute_capability"] = capability(stated) if stated else ()
    if figures["shared_bytes_per_block"] > figures["shared_bytes_per_sm"]:
        raise ConflictError(
            "shared_bytes_per_block is above shared_bytes_per_sm. Lower it.",
            field="shared_bytes_per_block",
        )
    return figures


def capability(value: object) -> tuple[int, int]:
    if match := re.fullmatch(r"[\[(]?(\d{1,2})(?:(?:\.|, )(\d))?[])]?", str(value)):
        return int(match[1]), int(match[2] or 0)
    raise ValueError('Write it as in "8.9"')


_ARITHMETIC = (
    "fp32_tflops",
    "fp16_tensor_tflops",
    "fp8_tensor_tflops",
    "fp4_tensor_tflops",
    "power_w",
)
# Figures that change by the same factor as another. Power does, so that it limits no more than now.
_FOLLOWERS = {"sms": _ARITHMETIC, "boost_mhz": _ARITHMETIC, "fp16_tensor_tflops": _ARITHMETIC[2:]}
_SHARED = ("shared_bytes_per_sm", "shared_bytes_per_block")
_UNITS = {"": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def changed_figures(card: Datasheet, changes: Mapping[str, str]) -> dict[str, Any]:
    """All the figures, unchecked, after changes such as {"sms": "2x", "l2_bytes": "100MiB"}."""
    figures = {name: getattr(card, name) for name in FIGURES}
    values = {name: _changed(card, name, text) for name, text in changes.items()}
    for name, value in values.items():
        for follower in filter(figures.get, _FOLLOWERS.get(name, ())):
            figures[follower] *= value / getattr(card, name)
        if name in _SHARED:  # the driver keeps the same few bytes for itself
            figures |= {each: getattr(card, each) + value - getattr(card, name) for each in _SHARED}
    return figures | values


def _changed(card: Datasheet, name: str, text: str) -> Any:
    if name not in RANGES:
        close = get_close_matches(name, RANGES, n=1)
        way_out = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(RANGES)}."
        raise InputError(f"`gpu_set` cannot change {name!r}. {way_out}")
    units = _UNITS if "bytes" in name else {"": 1}
    if (present := getattr(card, name)) is not None:
        units = units | {"x": present}
    number = re.fullmatch(r"(\d*\.?\d+(?:e\d\d?)?)([a-z]*)", text.replace("_", ""))
    if not number or number[2] not in units or len(text) > 40:
        factor = "" if present is None else f", such as {present}, or a factor, such as 2x"
        raise InputError(f"{name} is {text!r:.40}. Give `gpu_set` a number{factor}.")
    value = float(number[1]) * units[number[2]]
    is_scaled_count = number[2] and type(RANGES[name][0]) is int
    return round(value) if is_scaled_count else value
