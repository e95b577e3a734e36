"""Line charts as inline SVG, for the HTML report."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from p2pd.core.text import printable

_WIDTH, _HEIGHT = 900, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 44, 10, 26
COLOURS = ("#3b82f6", "#e8890c", "#16a34a", "#db2777", "#8b5cf6", "#0d9488", "#a16207", "#6b7280")
_MAX_POINTS = 1500


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    rough = max((high - low) / 5, 1 if whole else 0)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _span(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    if high - low > 1e-9 * max(1e-9, abs(low)):
        return low, high
    margin = abs(low) / 2 if 1e-18 < abs(low) < 1 else max(1.0, abs(high) / 100)  # a rate is far below 1
    return low - margin, high + margin


def lines(
    series: Mapping[str, Sequence[tuple[float, float]]],
    x_text: Callable[[float], str],
    marks: Sequence[tuple[float, str]] = (),
    *,
    height: int = _HEIGHT,
) -> str:
    """Empty if there is no point. Each mark is a place on the x axis, with a tooltip.

    A series has the colour of its place in `series`, also where one before it is empty.
    """
    in_range = {name: [(x, y) for x, y in points if abs(y) < 1e30] for name, points in series.items()}
    drawn = {name: points for name, points in in_range.items() if points}
    points = [point for each in drawn.values() for point in each]
    if not points:
        return ""
    left, right = _span([x for x, _ in points] + [x for x, _ in marks])
    low, high = _span([y for _, y in points])
    floor = height - _BOTTOM

    def across(x: float) -> str:
        return f"{_LEFT + (x - left) / (right - left) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def up(y: float) -> str:
        return f"{floor - (y - low) / (high - low) * (floor - _TOP):.1f}"

    parts = []
    for y in _ticks(low, high, all(isinstance(y, int) for _, y in points)):
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{up(y)}" y2="{up(y)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{up(y)}" dy="4" text-anchor="end">{y:.6g}</text>')
    for x in _ticks(left, right, whole=True):
        parts.append(f'<text x="{across(x)}" y="{height - 6}" text-anchor="middle">{x_text(x)}</text>')
    for x, words in marks:
        tip = f"<title>{escape(printable(words, 300))}</title>"
        parts.append(
            f'<rect x="{across(x)}" y="{floor - 14}" width="2" height="14" fill="#dc2626">{tip}</rect>'
        )
    legend = []
    for index, name in enumerate(series):
        if each := drawn.get(name):
            colour = COLOURS[index % len(COLOURS)]
            thinned = [*each[:: len(each) // _MAX_POINTS + 1], each[-1]]
            path = " ".join(f"{across(x)},{up(y)}" for x, y in thinned)
            stroke = f'stroke="{colour}" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"'
            parts.append(f'<polyline points="{path}" fill="none" {stroke}/>')
            if len(each) == 1:  # a line through it would be too small to see
                (x, y), fill = each[0], f'fill="{colour}"'
                parts.append(f'<circle cx="{across(x)}" cy="{up(y)}" r="4" {fill}/>')
            legend.append(f'<b style="color:{colour}">{escape(printable(name, 100))}</b>')
    key = f'<p class="legend">{" ".join(legend)}</p>' if len(series) > 1 else ""
    return f'{key}<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(parts)}</svg>'
