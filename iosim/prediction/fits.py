"""A kernel's fitted constants: at most eight for each pass and architecture, in its description."""

import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from iosim.algorithms import Algorithm, lookup, owner
from iosim.algorithms.description import SHIPPED
from iosim.core.launch import Launch
from iosim.core.problem import Problem
from iosim.errors import FileError, InputError
from iosim.formats import files
from iosim.hardware.architecture import stand_ins_of
from iosim.hardware.datasheet import Gpu
from iosim.perf.constants import Constants
from iosim.perf.fitted import SCORES

FORMAT_VERSION = 1
MAX_CONSTANTS = 8
ENOUGH_SHAPES = 20  # to settle them. With fewer, a fit stays close to a similar kernel's
PASSES = ("prefill", "decode", "backward")
# Such calls get other machine code, so a pass may have constants for each, as in "prefill-tf32".
REGIMES = ("fp32", "tf32", "wide", "fp8")
WIDEST_USUAL_D = 256
OVERRIDE_VARIABLE = "IOSIM_CONSTANTS"  # names a file whose fits replace a description's


class ErrorRange(NamedTuple):
    """Measured over predicted time, from percentile 2.5 to 97.5 of the rows left out of the fit.
    It holds about nine in ten new measurements."""

    low: float
    high: float


@dataclass(frozen=True)
class Fit:
    """The constants of one algorithm, pass and architecture. One that is named
    `softmax.constant` holds only for the kernel `softmax` and kernels such as `softmax.warp`."""

    values: Mapping[str, float]
    rows: int = 0
    cards: tuple[str, ...] = ()  # whose measurements it was fitted to
    error: ErrorRange | None = None
    calls: tuple[str, ...] = ()  # the unusual traits that some of those had: see evidence.traits
    same_as: str | None = None  # in place of all that: the kernel whose constants serve
    # The least and greatest d of its rows, for each `evidence.cache_layout`, if that was recorded.
    widths: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @cached_property
    def _known(self) -> dict[str, Constants]:
        return {}

    def of(self, kernel: str) -> Constants:
        if kernel not in self._known:
            own = {}
            for name in sorted(self.values, key=lambda name: name.count(".")):
                scope, _, constant = name.rpartition(".")
                if not scope or f"{kernel}.".startswith(f"{scope}."):
                    own[constant] = self.values[name]
            self._known[kernel] = Constants(**own)
        return self._known[kernel]


class FitKey(NamedTuple):
    algorithm: str
    architecture: str
    pass_: str

    @property
    def direction(self) -> str:
        return "backward" if self.pass_.startswith("backward") else "forward"


class ChosenFit(NamedTuple):
    """The constants that one kernel's pass gets on a card."""

    kernel: Algorithm  # whose description says what the forms cost
    wanted: FitKey
    used: FitKey  # the nearest that has a fit
    fit: Fit
    variant: str | None = None  # that runs the pass, if another kernel's constants serve for it

    def constants(self, launch: Launch, problem: Problem) -> Constants:
        """With what the problem's forms add to each score. A bias has a dense mask in it for
        nothing."""
        k = self.fit.of(launch.kernel)
        if not problem.forms:
            return k
        own = getattr(self.kernel.score_costs, launch.pass_)._asdict()
        costs = SCORES | {form: cost for form, cost in own.items() if cost is not None}
        costs |= {"dense_mask": 0.0} if problem.bias else {}
        cut_cost = costs.pop("mask", 0.0) if problem.mask else 0.0
        return k._replace(
            form_cost=sum(costs.get(form, 0.0) for form in problem.forms),
            cut_cost=cut_cost,
            l2_wait=costs.get("l2_wait", 0.0),
            hbm_wait=costs.get("hbm_wait", 0.0),
        )


def choose_fit(kernel: Algorithm, pass_: str, launches: Sequence[Launch], gpu: Gpu) -> ChosenFit:
    kernel, variant = owner(kernel, pass_), None
    if kernel.stand_ins:
        variant = next((one.kernel for one in launches if one.kernel in kernel.stand_ins), None)
        kernel = owner(lookup(kernel.stand_ins[variant]), pass_) if variant else kernel
    if pass_ == "forward":
        is_decode = launches[0].domain.n <= kernel.decode_up_to
        if kernel.family == "linear":  # token by token
            is_decode = launches[0].tile_k == 1
        pass_ = "decode" if is_decode else "prefill"
    if regime := _regime(launches):
        known = (kernel.fits, lookup(kernel.starts_from).fits)
        if any(f"{pass_}-{regime}" in passes for fits in known for passes in fits.values()):
            pass_ = f"{pass_}-{regime}"
    wanted = FitKey(kernel.name, gpu.architecture.family, pass_)
    nearest = _nearest_fit(kernel, wanted, gpu.architecture.stand_ins, overrides_version())
    return ChosenFit(kernel, wanted, *nearest, variant)


def _regime(launches: Sequence[Launch]) -> str | None:
    main = next((launch for launch in launches if launch.pair_flops), launches[0])
    if main.dtype == "fp32":
        return main.gemm_dtype
    if max(move.tensor.width for move in main.moves) > WIDEST_USUAL_D:
        return "wide"
    return "fp8" if main.dtype == "fp8" else None


def nearest_fit(key: FitKey) -> tuple[FitKey, Fit]:
    """The fit for this key, or else the closest one that there is."""
    return _nearest_fit(
        lookup(key.algorithm), key, stand_ins_of(key.architecture), overrides_version()
    )


@lru_cache(maxsize=1024)
def _nearest_fit(
    algorithm: Algorithm, key: FitKey, stand_ins: tuple[str, ...], version: object
) -> tuple[FitKey, Fit]:
    architectures = (key.architecture, *stand_ins)
    passes = [key.pass_, key.pass_.partition("-")[0]]
    if key.direction == "forward" or algorithm.family == "linear":  # whose passes scan alike
        passes += ("prefill", "decode")
    for kernel in (algorithm, owner(lookup(algorithm.starts_from), key.direction)):
        fits = fits_of(kernel)
        for near in (FitKey(kernel.name, name, p) for p in passes for name in architectures):
            if near in fits:
                other = fits[near].same_as
                return nearest_fit(near._replace(algorithm=other)) if other else (near, fits[near])
    return key, Fit({})


def fits_of(algorithm: Algorithm) -> dict[FitKey, Fit]:
    """Those of its description, and over them the user's."""
    name, tables = algorithm.name, algorithm.fits
    if tables and name not in SHIPPED:
        try:
            tables = _checked("description", tables, "fits")
        except InputError as error:
            message = f"{name}: {error} Or write its fits with `iosim fit`."
            raise FileError(message, field="fits") from None
    fits = {
        FitKey(name, architecture, pass_): _fit(table)
        for architecture, passes in tables.items()
        for pass_, table in passes.items()
    }
    overrides = _overrides(version) if (version := overrides_version()) else {}
    own = (item for item in overrides.items() if item[0].algorithm == Path(name).name)
    return fits | {key._replace(algorithm=name): fit for key, fit in own}


def overrides_version() -> tuple[Any, ...] | None:
    """Of the user's file of constants. It is in the key of every cache that depends on them."""
    return (path, files.version(path)) if (path := os.environ.get(OVERRIDE_VARIABLE)) else None


@lru_cache(maxsize=1)
def _overrides(version: tuple[Any, ...]) -> dict[FitKey, Fit]:
    return read_fits(version[0])


def read_fits(path: files.PathLike) -> dict[FitKey, Fit]:
    text = files.read_text(path, 2**20)
    try:
        fits = _checked("file", json.loads(text))["fits"]
    except (ValueError, RecursionError) as error:
        cause = f"{path} is not a file of fitted constants: {str(error).rstrip('.')}."
        raise FileError(f"{cause} Write one with `iosim fit`.") from None
    return {FitKey(*name.split("/")): _fit(fit) for name, fit in fits.items()}


def _checked(where: str, value: Any, place: str = "") -> Any:
    from iosim.formats.schema import checked

    return checked(_schemas()[where], value, place)


@cache
def _schemas() -> dict[str, Any]:
    """Of a user's fits, in a description and in a file of their own."""
    from iosim.formats.schema import number, such_that, table, word

    names = Constants._fields
    constant = such_that(str, lambda name: name.rpartition(".")[2] in names, "Name a constant")
    keys = {
        "constants": dict[constant, number(ge=0, allow_inf_nan=False, strict=False)],  # type: ignore[valid-type,misc]
        "same_as": word(SHIPPED),
        "rows": int,
        **dict.fromkeys(("cards", "calls"), list[str]),
        "held_out_range": such_that(
            list[float] | None, lambda ends: len(ends or ()) in (0, 2), "Give two numbers"
        ),
        "widths": dict[str, tuple[int, int]],
    }
    fit = such_that(
        table({}, keys, others=True),
        lambda fit: "constants" in fit or "same_as" in fit,
        "Give it constants",
    )
    name = such_that(str, lambda name: name.count("/") == 2, "Give KERNEL/ARCHITECTURE/PASS")
    fits = {"format_version": Literal[1], "fits": dict[name, fit]}  # type: ignore[valid-type]
    regimes = (f"{pass_}-{regime}" for pass_ in PASSES for regime in REGIMES)
    passes = table({}, dict.fromkeys((*PASSES, *regimes), fit))
    shipped = stand_ins_of("")
    family = such_that(  # a user's architecture has a family of its own
        str,
        lambda name: name in shipped or not get_close_matches(name.lower(), shipped, cutoff=0.85),
        f"Give one of {', '.join(shipped)}, or the family of your architecture",
    )
    return {
        "description": dict[family, passes],  # type: ignore[valid-type]
        "file": table(fits, {}, others=True),
    }


def _fit(table: Mapping[str, Any]) -> Fit:
    if "same_as" in table:
        return Fit({}, same_as=table["same_as"])
    values = {name: float(value) for name, value in table.get("constants", {}).items()}
    error = ErrorRange(*table["held_out_range"]) if table.get("held_out_range") else None
    cards, calls = (tuple(table.get(key, ())) for key in ("cards", "calls"))
    widths = {name: (low, high) for name, (low, high) in table.get("widths", {}).items()}
    return Fit(values, table.get("rows", 0), cards, error, calls, widths=widths)


def _table(fit: Fit) -> dict[str, Any]:
    origin = {"rows": fit.rows, "cards": fit.cards, "calls": fit.calls, "held_out_range": fit.error}
    return {"constants": dict(fit.values), **origin, "widths": dict(fit.widths)}


def write_fits(fits: Mapping[FitKey, Fit], path: files.PathLike, *, overwrite: bool) -> None:
    """A file for OVERRIDE_VARIABLE. A description's fits go under its file name."""
    table = {
        "/".join((Path(key.algorithm).name, *key[1:])): _table(fit)
        for key, fit in sorted(fits.items())
    }
    text = json.dumps({"format_version": FORMAT_VERSION, "fits": table}, indent=1)
    files.write_text(path, text + "\n", overwrite=overwrite)


def with_fits(description: str, fits: Mapping[FitKey, Fit]) -> str:
    """A description's text, comments and all, with these fits added or replaced."""
    import tomlkit

    for (_, architecture, pass_), fit in sorted(fits.items()):
        table = tomlkit.table()
        for key, value in _table(fit).items():
            if isinstance(value, dict) and value:
                table[key] = tomlkit.inline_table()
                table[key].update(value)
            elif value:
                table[key] = value
        # At the end: in place, tomlkit misfiles it among dotted keys or tables that are apart.
        kept = tomlkit.parse(description)
        kept.get("fits", {}).get(architecture, {}).pop(pass_, None)
        added = tomlkit.dumps({"fits": {architecture: {pass_: table}}})
        description = f"{tomlkit.dumps(kept).rstrip()}\n\n{added}"
    try:
        tomllib.loads(description)
    except tomllib.TOMLDecodeError:
        way_out = "Give each a heading, such as [fits.hopper.prefill]."
        raise FileError(f"The description's fits are in braces. {way_out}", field="fits") from None
    return description
