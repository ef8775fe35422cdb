"""One list of a bench as SVG: a line for each case, and on it each contender's speed as a share of bare cuBLAS's."""

import math
from collections.abc import Callable, Iterator
from html import escape
from itertools import groupby

from coda_agent.bench.record import Record, Row

# A label, a colour that stays distinct to colour-blind eyes, and a mark around (0, 0). Later ones are drawn on top.
_MARKS = {
    "eager": ("eager", "#999999", "M-3-3L3 3M-3 3L3-3"),
    "compile": ("torch.compile", "#e69f00", "M-3-3h6v6h-6z"),
    "max-autotune": ("max-autotune", "#d55e00", "M0-4L4 0L0 4L-4 0z"),
    "liger": ("Liger", "#cc79a7", "M-4 0h8M0-4v8"),
    "quack": ("QuACK", "#009e73", "M0-4L4 3h-8z"),
    "coda": ("coda-kernels", "#000000", "M0 4L4-3h-8z"),
    "portable": ("ours, portable", "#56b4e9", "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0"),
    "ours": ("ours", "#0060c0", "M-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0"),
}
_WIDTH, _TOP, _LINE, _LABELS, _MARGIN = 960, 86, 14, 124, 18
_MOST_TICKS = 9


def render(record: Record, rows: list[Row]) -> str | None:
    """None if nothing in these rows was timed."""
    rows = [row for row in rows if _speeds(row)]
    if not rows:
        return None
    ticks = _ticks([speed for row in rows for speed in _speeds(row).values()])
    panels = [list(same) for _, same in groupby(rows, key=lambda row: row.case.kernel)]
    half = math.ceil(len(panels) / 2)
    columns = [column for column in (panels[:half], panels[half:]) if column]
    bottom = _TOP + _LINE * max(sum(len(panel) + 2 for panel in column) for column in columns)
    width = _WIDTH / len(columns)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_MARGIN, 24, "Speed of the fused operator, relative to the bare cuBLAS product", 'font-size="15"'),
        _text(_MARGIN, 41, f"{record.method}. Bars span the interquartile range. Right is faster.", 'fill="#555"'),
        *_legend({name for row in rows for name in _speeds(row)}),
    ]
    for index, column in enumerate(columns):
        parts += _column(column, ticks, index * width + _MARGIN, (index + 1) * width - _MARGIN, bottom)
    size = f'viewBox="0 0 {_WIDTH} {bottom + 24}" width="{_WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _speeds(row: Row) -> dict[str, float]:
    times = row.times
    return {name: times["cublas"] / times[name] for name in _MARKS if name in times and "cublas" in times}


def _ticks(speeds: list[float]) -> list[float]:
    low, high = min(*speeds, 0.9), max(*speeds, 1.05)
    steps = (factor * 10.0**power for power in range(-1, 300) for factor in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step < _MOST_TICKS)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _legend(names: set[str]) -> Iterator[str]:
    x = _MARGIN + 4
    for name in (name for name in reversed(_MARKS) if name in names):
        yield _mark(name, x, 62) + _text(x + 9, 66, _MARKS[name][0])
        x += 36 + 6 * len(_MARKS[name][0])


def _column(panels: list[list[Row]], ticks: list[float], left: float, right: float, bottom: int) -> Iterator[str]:
    def place(speed: float) -> float:
        share = (speed - ticks[0]) / (ticks[-1] - ticks[0])
        return left + _LABELS + min(max(share, 0), 1) * (right - left - _LABELS)

    for tick in ticks:
        yield f'<path d="M{place(tick):.1f} {_TOP - 6}V{bottom - 4}" stroke="#e4e4e4"/>'
        yield _text(place(tick), bottom + 10, f"{tick:g}", 'text-anchor="middle"')
    yield f'<path d="M{place(1):.1f} {_TOP - 6}V{bottom - 4}" stroke="#777"/>'
    y = _TOP
    for panel in panels:
        yield _text(left, y + 8, panel[0].case.kernel, 'font-weight="bold"')
        for index, row in enumerate(panel):
            yield from _line(row, left, y + 6 + _LINE * (index + 1), place)
        y += _LINE * (len(panel) + 2)


def _line(row: Row, left: float, y: float, place: Callable[[float], float]) -> Iterator[str]:
    yield _text(left + _LABELS - 8, y + 4, row.case.shape, 'text-anchor="end" fill="#555"')
    for name, speed in _speeds(row).items():
        half = (row.results[name].spread or 0) / 2
        bar = f"M{place(speed * (1 - half)):.1f} {y}H{place(speed * (1 + half)):.1f}"
        yield f'<path d="{bar}" stroke="{_MARKS[name][1]}"/>' + _mark(name, place(speed), y)


def _mark(name: str, x: float, y: float) -> str:
    _, colour, outline = _MARKS[name]
    paint = f'stroke="{colour}" stroke-width="1.3" fill="{colour if name == "ours" else "none"}"'
    return f'<path class="{name}" transform="translate({x:.1f} {y})" d="{outline}" {paint}/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'
