"""Fits the time model's constants to measurements, and says how it does on rows left out."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from iosim.algorithms import lookup, owner
from iosim.algorithms.schedule import KernelPass
from iosim.core.measurements import ShapeRow, problem_cells
from iosim.core.problem import Problem
from iosim.core.progress import Progress, no_progress
from iosim.errors import InputError, LimitError
from iosim.fitting.validate import Score, quantile, schedule_of, score
from iosim.perf.constants import Constants
from iosim.perf.l2 import LaunchHbm, hbm_traffic
from iosim.perf.launches import launch_times
from iosim.perf.traffic import LaunchTraffic, launch_traffic
from iosim.prediction.cost import Cost, constants_of, cost
from iosim.prediction.engine import engine_us, writes_cache
from iosim.prediction.evidence import cache_layout, traits
from iosim.prediction.fits import (
    ENOUGH_SHAPES,
    MAX_CONSTANTS,
    ErrorRange,
    Fit,
    FitKey,
    nearest_fit,
)

FOLDS = 5
MIN_ROWS = 5  # different calls or configurations
MAX_ROWS = 2000  # for one fit: each takes a few seconds for a hundred rows
_TYPICAL_ERROR = 0.04  # rows off by much more pull on the fit no harder than by their sign
_PULL = 0.01  # towards the defaults, so that constants that the rows do not settle stay sane
_PULL_APART = 1.2  # with few shapes, and over their rows: on each constant's factor, to their mean
_PULL_TOGETHER = 0.03  # and on that mean
_ENOUGH_ERRORS = 40  # for their own quantiles to be the range
_PRIOR_ROWS, _PRIOR_ERROR = 2, 0.1  # with fewer, the range counts these beside the real ones
_RIVAL_WEIGHT = 2  # of the differences between one shape's tiles, by which `tune` ranks them
_LEAST = {"tensor_cost": 1.0, "hbm_cost": 1.0}  # no kernel beats the calibration


@dataclass(frozen=True)
class Sample:
    row: ShapeRow
    cost: Cost

    def error(self, fit: Fit) -> float:
        """predicted / measured - 1, with these constants."""
        burst_us = self.cost.burst_us - self._own_us + self._pass_us(fit)
        predicted_us = burst_us * self.cost.predicted_us / self.cost.burst_us  # a long call slows
        return predicted_us / self.row.figures["time_us"] - 1

    def _pass_us(self, fit: Fit) -> float:
        """Of its first pass: in a mixed batch, the long sequences. The rest is as predicted."""
        one, gpu, (traffic, hbm) = self._pass, self.cost.gpu, self._counted
        chosen, warm_l2 = self.cost.first_fit._replace(fit=fit), bool(one.problem.warm_l2)
        constants = [constants_of(one, launch, chosen, gpu) for launch in one.launches]
        time_us = sum(time.time_us for time in launch_times(traffic, hbm, constants, gpu, warm_l2))
        return time_us + (engine_us(one, gpu, constants, hbm) if writes_cache(one, chosen) else 0)

    @property
    def _pass(self) -> KernelPass:
        return self.cost.schedule.passes[self.cost.schedule.first]

    @cached_property
    def _own_us(self) -> float:
        return self._pass_us(self.cost.first_fit.fit)

    @cached_property
    def _counted(self) -> tuple[list[LaunchTraffic], list[LaunchHbm]]:
        traffic = [launch_traffic(launch) for launch in self._pass.launches]
        return traffic, hbm_traffic(traffic, self.cost.gpu)

    @property
    def problem(self) -> Problem:
        """The call, as the kernel that is fitted gets it."""
        return self._pass.problem if self._pass.stands_alone else self.cost.schedule.problem

    @property
    def fold(self) -> int:
        """All rows of one shape share a fold, whatever their tiles or card. Empty cells are left
        out, so that a new column does not deal the folds anew."""
        cells = problem_cells(self.row.problem) | {"dtype": None, "kv_dtype": None}
        shape = sorted((name, cell) for name, cell in cells.items() if cell)
        return zlib.crc32(repr(shape).encode()) % FOLDS


class Fitted(NamedTuple):
    key: FitKey
    fit: Fit
    # Rows with their errors, each predicted by constants that were fitted without it.
    cross_validated: list[tuple[Sample, float]]
    other_cards: list[tuple[Sample, float]]
    adapted_from: FitKey | None = None  # whose constants it was held close to, for lack of shapes

    @property
    def held_out(self) -> Score | None:
        return score(error for _, error in self.cross_validated)

    @property
    def transfer(self) -> Score | None:
        return score(error for _, error in self.other_cards)

    def to_dict(self) -> dict[str, Any]:
        names = dict(zip(("algorithm", "architecture", "pass"), self.key, strict=True))
        scores = {"held_out": self.held_out, "held_out_cards": self.transfer}
        trust = {"range": self.fit.error, "adapted_from": self.adapted_from}
        return {**names, "cards": self.fit.cards, "constants": self.fit.values, **scores, **trust}


class Fitting(NamedTuple):
    fitted: list[Fitted]
    unused: dict[str, int]  # rows, by the reason


def fit_rows(
    rows: Sequence[ShapeRow],
    held_out_cards: Collection[str] = (),
    report: Progress = no_progress,
) -> Fitting:
    """One fit for each algorithm, architecture and pass that has enough timed rows."""
    groups: dict[FitKey, list[Sample]] = {}
    unused: Counter[str] = Counter()
    for row in rows:
        if "time_us" not in row.figures:
            unused["they have no time_us"] += 1
        elif row.problem.pass_ == "both":
            unused["they time both passes at once"] += 1
        elif (predicted := cost(schedule_of(row))).first_fit.variant:
            unused["the description's stand_ins give them another kernel's constants"] += 1
        else:
            _, wanted, used, *_ = predicted.first_fit  # prefill's may serve decode
            is_own = (used.algorithm, used.direction) == (wanted.algorithm, wanted.direction)
            key = wanted._replace(pass_=used.pass_) if is_own else wanted
            groups.setdefault(key, []).append(Sample(row, predicted))

    for key in [key for key in groups if key.pass_ == "decode"]:
        prefill = groups.get(key._replace(pass_="prefill"), [])
        if 0 < min(len(prefill), len(groups[key])) < MIN_ROWS and nearest_fit(key)[0] != key:
            prefill += groups.pop(key)  # one fit then serves both

    fitted = []
    for done, (key, samples) in enumerate(sorted(groups.items())):
        report(done, len(groups))
        training = [s for s in samples if s.row.gpu.name not in held_out_cards]
        if len(training) > MAX_ROWS:
            raise LimitError(f"{'/'.join(key)} has over {MAX_ROWS:,} rows. Give a sample of them.")
        others = [s for s in samples if s.row.gpu.name in held_out_cards]
        if len({s.cost.schedule for s in training}) < MIN_ROWS:
            unused[f"{'/'.join(key)} has under {MIN_ROWS} different calls to fit"] += len(samples)
        elif len({s.row.problem for s in training}) < ENOUGH_SHAPES:
            fitted.append(_adapt_and_test(key, training, others))
        else:
            fitted.append(_fit_and_test(key, training, others))
    if not fitted:
        reasons = "; ".join(unused)
        raise InputError(f"No row can be fitted: {reasons}. Time more of them.")
    return Fitting(fitted, unused)


def _fit_and_test(key: FitKey, training: list[Sample], others: list[Sample]) -> Fitted:
    _, shipped = nearest_fit(key)
    start = shipped.values
    if any(s.row.gpu.name in shipped.cards for s in others):  # it has seen a card that is held out
        start = solve(training, {name: _default(name) or 1.0 for name in start}).values
    best = solve(training, start)
    tested = []
    for fold in range(FOLDS):
        if left_out := [s for s in training if s.fold == fold]:
            without = solve([s for s in training if s.fold != fold], best.values)
            tested += [(s, s.error(without)) for s in left_out]
    ratios = [1 / (1 + error) for _, error in tested]
    factor = _likely_factor(tested, len(tested)) if len(tested) < _ENOUGH_ERRORS else 1.0
    low, high = min(1 / factor, quantile(ratios, 0.025)), max(factor, quantile(ratios, 0.975))
    fit = with_origin(best, training, low, high)
    return Fitted(key, fit, tested, [(s, s.error(fit)) for s in others])


def _adapt_and_test(key: FitKey, training: list[Sample], others: list[Sample]) -> Fitted:
    """Few shapes cannot settle eight constants. So those of the nearest well-founded fit move
    together freely, and apart only as far as the rows insist."""
    source, similar = nearest_fit(key)
    if 0 < similar.rows < ENOUGH_SHAPES:  # itself adapted, perhaps to these very rows
        start = owner(lookup(lookup(key.algorithm).starts_from), training[0].row.problem.pass_)
        source, similar = nearest_fit(key._replace(algorithm=start.name))
    units: list[object] = [s.row.problem for s in training]
    if len(set(units)) < MIN_ROWS:
        units = [s.cost.schedule for s in training]
    folds = {unit: number % (2 * FOLDS) for number, unit in enumerate(dict.fromkeys(units))}
    tested = []
    for fold in set(folds.values()):
        kept = [s for s, unit in zip(training, units, strict=True) if folds[unit] != fold]
        without = solve(kept, similar.values, stay_close=True)
        left_out = (s for s, unit in zip(training, units, strict=True) if folds[unit] == fold)
        tested += [(s, s.error(without)) for s in left_out]
    factor = _likely_factor(tested, len(folds))
    best = solve(training, similar.values, stay_close=True)
    fit = with_origin(best, training, 1 / factor, factor)
    return Fitted(key, fit, tested, [(s, s.error(fit)) for s in others], source)


def _likely_factor(tested: list[tuple[Sample, float]], independent: int) -> float:
    """By which a time may be off either way. Student's t allows for how few the errors are."""
    from scipy.stats import t

    square, count = fmean(math.log1p(e) ** 2 for _, e in tested), independent + _PRIOR_ROWS
    variance = (independent * square + _PRIOR_ROWS * _PRIOR_ERROR**2) / count
    return math.exp(t.ppf(0.975, count) * math.sqrt(variance))


def with_origin(fit: Fit, training: list[Sample], low: float, high: float) -> Fit:
    cards = tuple(sorted({s.row.gpu.name for s in training}))
    problems = [s.problem for s in training]
    calls = tuple(sorted({trait for problem in problems for trait in traits(problem)}))
    widths: dict[str, tuple[int, int]] = {}
    for layout, d in sorted({(cache_layout(problem), problem.d) for problem in problems}):
        widths[layout] = widths.get(layout, (d, d))[0], d
    error = ErrorRange(round(low, 3), round(high, 3))
    return Fit(fit.values, len(training), cards, error, calls, widths=widths)


def _default(name: str) -> float:
    """The value for a kernel that wastes nothing. If L2 is warm at all, that is all of it."""
    ideal = Constants(warm_partition_share=1.0)
    return float(getattr(ideal, name.rpartition(".")[2]))


def solve(samples: Sequence[Sample], start: Mapping[str, float], stay_close: bool = False) -> Fit:
    """Robust least squares on the logarithm of time. `start` names the constants to vary."""
    from scipy.optimize import least_squares

    if len(start) > MAX_CONSTANTS:
        raise InputError(f"A fit has {len(start)} constants. Keep {MAX_CONSTANTS}.")
    kept = {name: start[name] for name in start if _is_for_other_calls(name, start, samples)}
    start = {name: value for name, value in start.items() if name not in kept}
    defaults = list(map(_default, start))
    floors = [_LEAST.get(name.rpartition(".")[2], 0.0) for name in start]
    shapes: dict[tuple[Problem, str], list[int]] = {}
    for index, sample in enumerate(samples):
        shapes.setdefault((sample.row.problem, sample.row.gpu.name), []).append(index)
    rivals = [rows for rows in shapes.values() if len(rows) > 1 and not stay_close]

    def pulls(values: Any) -> list[float]:
        if not stay_close:
            pairs = zip(values, defaults, strict=True)
            return [_PULL * math.log((1 + v) / (1 + d)) for v, d in pairs]
        pairs = zip(values, start.values(), strict=True)
        factors = [math.log((0.1 + v) / (0.1 + s)) for v, s in pairs]
        mean, apart = fmean(factors), _PULL_APART / len(samples)
        return [*(apart * (factor - mean) for factor in factors), _PULL_TOGETHER * mean]

    def residuals(values: Any) -> list[float]:
        fit = Fit(dict(zip(start, values.tolist(), strict=True)) | kept)
        errors = [math.log1p(sample.error(fit)) for sample in samples]
        gaps = []
        for rows in rivals:
            mean = sum(errors[row] for row in rows) / len(rows)
            gaps += [_RIVAL_WEIGHT * (errors[row] - mean) for row in rows]
        return errors + gaps + pulls(values)

    solution = least_squares(
        residuals,
        [max(value, least + 0.02) for value, least in zip(start.values(), floors, strict=True)],
        bounds=(floors, math.inf),
        loss="soft_l1",
        f_scale=_PRIOR_ERROR if stay_close else _TYPICAL_ERROR,
        diff_step=1e-3,
        ftol=1e-3,
        max_nfev=40,
    )
    found = {name: round(float(x), 3) for name, x in zip(start, solution.x, strict=True)}
    return Fit(found | kept)


def _is_for_other_calls(name: str, values: Mapping[str, float], samples: Sequence[Sample]) -> bool:
    """Whether a constant is of a format or a launch that no row has. It then keeps its value."""
    own, other = Fit(dict(values)), Fit({**values, name: 10 * values[name] + 10})
    return "." in name and all(sample.error(own) == sample.error(other) for sample in samples)
