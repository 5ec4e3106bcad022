"""The lower bound's formula, with its numbers filled in."""

from collections.abc import Iterable

from iosim.bound.formula import all_products, best_cut, fewest_touched, lower_bound, proof_depth
from iosim.core.problem import Problem


def explain_bound(
    problem: Problem, m: int, sms_counts: Iterable[int], in_bytes: bool = True
) -> list[str]:
    """For one SM, and for each of these numbers of SMs that share the products evenly."""
    products, heads = all_products(problem), problem.batch * problem.kv_heads
    lines = [
        f"W = visible pairs x width of V = {products // problem.d_v:,} x {problem.d_v} = "
        f"{products:,} products",
        "X(w) = min(4 sqrt(d w), 3 w^(2/3)), the fewest elements that w of them touch"
        + ", with half of d for a latent cache" * problem.latent,
        "T(w) = s x X(w / s) - (s - 1) x M, for the best cut of w into s parts",
    ]

    def total(sms: int) -> str:
        elements = lower_bound(problem, m, sms).elements
        passes = ", for each pass" * (problem.pass_ == "both")
        in_all = f" = {elements * problem.kv_element_bytes:,} bytes" * in_bytes
        return f"{passes} = {elements:,} elements{in_all}"

    if not problem.lengths:
        lines += _transfers(problem, m, heads, "KV heads of the batch")
    each = "T of each KV head, or its compulsory elements if more, summed"
    if heads == 1:
        each = "T, or the compulsory if more"
    lines.append(f"minimum for one SM = {each}{total(1)}")
    for sms in sorted(set(sms_counts) - {1}):
        lines += [
            *_transfers(problem, m, sms, "SMs"),
            f"minimum for {sms:,} SMs = {sms:,} x T, or that for one SM if more{total(sms)}",
        ]
    return lines


def _transfers(problem: Problem, m: int, parts: int, of: str) -> list[str]:
    share, d = all_products(problem) // parts, proof_depth(problem)
    transfers, s = best_cut(share, d, m)
    name = "T(W)" if parts == 1 else f"T(W / {parts:,} {of})"
    w, touched = share // s, fewest_touched(share // s, d)
    return [
        f"the best cut has s = {s:,}, and each part {share:,} / {s:,} = {w:,}",
        f"X(part) = min(4 sqrt({d} x {w:,}), 3 x {w:,}^(2/3)) = {touched:,}",
        f"{name} = {s:,} x {touched:,} - {s - 1:,} x {m:,} = {transfers:,}",
    ]


def assumptions(problem: Problem) -> str:
    """What the bounds count and take for granted, beside even shares."""
    inputs = "a Q apart from the latent cache" if problem.latent else "distinct Q, K and V"
    return (
        "what enters and leaves the SMs (multicast does not lower that), with "
        f"{inputs} and separate passes"
    )
