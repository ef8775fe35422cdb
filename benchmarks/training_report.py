"""Turns the training benchmark's results into the tables of its page, and the plot of the loss curves."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Rows = list[Sequence[object]]

BLOCK_GOALS = {2048: 1.07, 4096: 1.04}
NEEDED = ("machine", "step", "loss", "errors-small", "curve")


def report(results: Results, page: Path) -> None:
    """Each section of the page lies between `<!-- measured: NAME -->` and `<!-- end -->`."""
    needed = [*NEEDED, *(f"{name}-{width}" for name in ("block", "errors") for width in BLOCK_GOALS)]
    if missing := [name for name in needed if name not in results or "failed" in results[name]]:
        sys.exit(f"these results are missing or failed: {', '.join(missing)}")
    sections = {section.__name__: section(results) for section in (goals, block, step, loss, accuracy, curve)}
    pattern = re.compile(r"(<!-- measured: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda found: f"{found[1]}{sections[found[2]]}\n{found[3]}", page.read_text()))
    page.with_name("training-loss.svg").write_text(plot(results["curve"]["unfused"], results["curve"]["fused"]))
    print(sections["goals"])


def table(header: Sequence[str], rows: Rows, numeric: bool = True) -> str:
    rule = "|---|" + ("--:|" if numeric else "---|") * (len(header) - 1)
    first, *rest = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    return "\n".join([first, rule, *rest])


def ratio(times: Results, above: Iterable[str], below: str) -> tuple[float, str]:
    """The least time of those `above` over that `below`; and as text, with its standard error."""
    top, bottom = min((times[name] for name in above), key=lambda timing: timing["ms"]), times[below]
    value = top["ms"] / bottom["ms"]
    return value, f"{value:.3f}x ± {value * math.hypot(top['error'], bottom['error']):.3f}"


def worst_errors(results: Results) -> dict[str, float]:
    return {
        "the block, at both timed sizes": max(results[f"errors-{width}"]["worst_ratio"] for width in BLOCK_GOALS),
        "a four-layer Llama of width 256: its logits and every gradient": results["errors-small"]["worst_ratio"],
        "the loss layer, at 8,192 tokens": results["loss"]["errors"]["worst_ratio"],
    }


def goals(results: Results) -> str:
    rows: list[tuple[str, str, bool]] = []
    for width, goal in BLOCK_GOALS.items():
        times = results[f"block-{width}"]
        value, text = ratio(times, ("compile", "compile-concatenated"), "ours")
        rows.append((f"the block at width {width} is {goal}x as fast as torch.compile", text, value >= goal))
        value, text = ratio(times, ("ours",), "bare")
        rows.append(("it takes at most 1.08x the time of its bare products", text, value <= 1.08))
    times, peaks = results["step"]["times"], results["step"]["peak_gib"]
    value, text = ratio(times, set(times) - {"ours"}, "ours")
    rows.append(("a training step is faster than torch.compile and Liger", text, value > 1 and "liger" in times))
    rows.append(("it is 1.05x as fast as the better of them", "as above", value >= 1.05 and "liger" in times))
    share = peaks["ours"] / peaks.get("liger", math.nan)
    rows.append(("it needs no more memory than Liger", f"{share:.0%} of Liger's", share <= 1))
    shares = {int(tokens): peak["ours"] / peak["eager"] for tokens, peak in results["loss"]["peak_gib"].items()}
    text = ", ".join(f"{share:.0%} at {tokens:,}" for tokens, share in shares.items()) + " tokens"
    rows.append(("the loss needs under a quarter of eager's memory", text, max(shares.values()) < 0.25))
    worst = max(worst_errors(results).values())
    rows.append(("errors are at most 1.5x eager's", f"{worst:.2f}x at worst, with random weights", worst <= 1.5))
    machine = dict(results["machine"])
    method = f"On an {machine.pop('device')}, with {', '.join(f'{name} {v}' for name, v in machine.items())}:"
    verdicts: Rows = [(goal, text, "yes" if met else "no") for goal, text, met in rows]
    return f"{method}\n\n{table(('goal', 'measured', 'met'), verdicts, numeric=False)}"


def block(results: Results) -> str:
    names = {
        "ours": "`block`",
        "compile": "torch.compile",
        "compile-concatenated": "the same, weights concatenated",
        "eager": "eager",
        "bare": "twelve bare cuBLAS products",
    }
    rows: Rows = [(width, *(f"{results[f'block-{width}'][name]['ms']:.2f}" for name in names)) for width in BLOCK_GOALS]
    return table(("width", *names.values()), rows)


def step(results: Results) -> str:
    names = {
        "ours": "`fuse`",
        "compile": "torch.compile, of each layer and of the head with its loss",
        "liger": "Liger, with its defaults",
    }
    times, peaks = results["step"]["times"], results["step"]["peak_gib"]
    return table(("", "ms", "peak GiB"), [(names[n], f"{times[n]['ms']:.1f}", f"{peaks[n]:.1f}") for n in times])


def loss(results: Results) -> str:
    peaks, times = results["loss"]["peak_gib"], results["loss"]["times"]
    rows: Rows = [
        (label, *(f"{peak[name]:.2f}" for peak in peaks.values()), f"{times[name]['ms']:.1f}")
        for name, label in (("ours", "`linear_cross_entropy`"), ("eager", "eager, as Hugging Face computes it"))
    ]
    counts = [f"{int(tokens):,}" for tokens in peaks]
    return table(("", f"GiB at {counts[0]} tokens", *(f"at {n}" for n in counts[1:]), f"ms at {counts[-1]}"), rows)


def accuracy(results: Results) -> str:
    return table(("", "worst ratio"), [(name, f"{worst:.2f}") for name, worst in worst_errors(results).items()])


def curve(results: Results) -> str:
    return f"The fused and unfused losses never differ by more than {results['curve']['largest_gap']:.2g}."


def plot(unfused: Sequence[float], fused: Sequence[float]) -> str:
    """Both losses above, and their difference below."""
    left, right, shapes = 80, 680, []

    def x(step: int) -> float:
        return left + (right - left) * step / len(fused)

    def text(x: float, y: float, words: object, anchor: str = "end", fill: str = "#222") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}" fill="{fill}">{words}</text>')

    def panel(top: int, bottom: int, ticks: Sequence[float], *curves: tuple[Sequence[float], str, float]) -> None:
        def y(value: float) -> float:
            return bottom + (top - bottom) * (value - ticks[0]) / (ticks[-1] - ticks[0])

        for tick in ticks:
            shapes.append(f'<path d="M{left} {y(tick):.0f}H{right}" stroke="#e4e4e4"/>')
            text(left - 8, y(tick), f"{tick:.2g}")
        for values, colour, width in curves:
            points = " ".join(f"{x(step):.0f},{y(value):.1f}" for step, value in enumerate(values))
            shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>')

    gaps = [ours - theirs for ours, theirs in zip(fused, unfused, strict=True)]
    reach = max(map(abs, gaps)) or 1.0
    panel(30, 260, range(math.ceil(max(*fused, *unfused)) + 1), (unfused, "#bbb", 5), (fused, "#1f77b4", 1.5))
    panel(305, 365, (-reach, 0, reach), (gaps, "#1f77b4", 1))
    text(left, 15, "loss", "start")
    text(right - 50, 15, "unfused", fill="#888")
    text(right, 15, "fused", fill="#1f77b4")
    text(left, 290, "fused minus unfused", "start")
    for step in range(0, len(fused) + 1, max(len(fused) // 4, 1)):
        text(x(step), 382, step or "step 0", "middle")
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 400" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="700" height="400" fill="#fff"/>', *shapes, "</svg>\n"])
