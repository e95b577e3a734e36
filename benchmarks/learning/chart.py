"""Loss curves as a small SVG."""

import math
from collections.abc import Mapping, Sequence

Curve = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 400, 290  # of a panel
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 380, 34, 240
_COLOURS = ("#777777", "#0072b2", "#009e73", "#e69f00", "#d55e00")


def draw(panels: Mapping[str, Mapping[str, Curve]]) -> str:
    """One panel for each title. A name has the same colour in all."""
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    colours = dict(zip(names, _COLOURS, strict=False))
    width, height = _WIDTH * len(panels), _HEIGHT + 20
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for index, (title, curves) in enumerate(panels.items()):
        parts += [f'<g transform="translate({index * _WIDTH})">', *_panel(title, curves, colours), "</g>"]
    for index, name in enumerate(names):
        x, y = _LEFT + index * (width - _LEFT) / len(names), _HEIGHT + 4
        parts += [_line([(x, y - 4), (x + 20, y - 4)], colours[name], 2), _text(x + 26, y, name, "start")]
    return "\n".join([*parts, "</svg>", ""])


def _panel(title: str, curves: Mapping[str, Curve], colours: Mapping[str, str]) -> list[str]:
    steps, losses = zip(*(point for curve in curves.values() for point in curve), strict=True)
    across, up = _ticks(0, max(steps)), _ticks(min(losses), max(losses))

    def place(step: float, loss: float) -> tuple[float, float]:
        return (
            _LEFT + step / across[-1] * (_RIGHT - _LEFT),
            _BOTTOM - (loss - up[0]) / (up[-1] - up[0]) * (_BOTTOM - _TOP),
        )

    middle = (_LEFT + _RIGHT) / 2
    parts = [_text(middle, 20, f"{title}: held-out loss"), _text(middle, _BOTTOM + 34, "steps for each node")]
    for loss in up:
        y = place(0, loss)[1]
        parts += [
            _line([(_LEFT, y), (_RIGHT, y)], "#dddddd", 1),
            _text(_LEFT - 6, y + 4, f"{loss:.2f}", "end"),
        ]
    parts += [_text(place(step, 0)[0], _BOTTOM + 16, f"{step:g}") for step in across]
    return parts + [_line([place(*point) for point in curves[name]], colours[name], 2) for name in curves]


def _ticks(low: float, high: float) -> list[float]:
    span = high - low or 1
    unit = 10 ** math.floor(math.log10(span / 7))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 7)
    return [gap * index for index in range(math.floor(low / gap), math.ceil((low + span) / gap) + 1)]


def _line(points: Curve, colour: str, width: int) -> str:
    places = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
