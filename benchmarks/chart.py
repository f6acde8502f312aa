"""The main table as an SVG bar chart, on a logarithmic scale around one server's time."""

import math
from html import escape

_COLOURS = ("#1f6feb", "#79b8ff", "#d9822b")
_LEFT_MARGIN, _PIXELS_PER_DOUBLING, _BAR_HEIGHT, _MIN_RATIO = 190, 70, 11, 0.25


def _scale_x(ratio):
    return _LEFT_MARGIN + _PIXELS_PER_DOUBLING * math.log2(max(ratio, _MIN_RATIO) / _MIN_RATIO)


def render_svg(measurements, columns):
    height = 60 + len(measurements) * (_BAR_HEIGHT * len(columns) + 12)
    parts = [f'<rect width="760" height="{height}" fill="white"/>']
    for tick in (0.25, 0.5, 1, 2, 4, 8, 16):
        colour = "#444" if tick == 1 else "#e4e4e4"
        parts.append(f'<path d="M{_scale_x(tick):.0f} 44V{height}" stroke="{colour}"/>')
        parts.append(
            f'<text x="{_scale_x(tick):.0f}" y="39"'
            f' text-anchor="middle">{"one server" if tick == 1 else f"{tick:g}x"}</text>'
        )
    for index, (column, colour) in enumerate(zip(columns, _COLOURS, strict=False)):
        parts.append(f'<rect x="{_LEFT_MARGIN + index * 130}" y="8" width="11" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{_LEFT_MARGIN + index * 130 + 16}" y="18">{escape(column)}</text>')
    for row, measurement in enumerate(measurements):
        top = 52 + row * (_BAR_HEIGHT * len(columns) + 12)
        parts.append(
            f'<text x="{_LEFT_MARGIN - 30}" y="{top + 20}" text-anchor="end">{escape(measurement.workload)}</text>'
        )
        for index, (column, colour) in enumerate(zip(columns, _COLOURS, strict=False)):
            if isinstance(ratio := measurement.ratios.get(column), float):
                (left, right), y = sorted((_scale_x(1), _scale_x(ratio))), top + index * _BAR_HEIGHT
                parts.append(
                    f'<rect x="{left:.0f}" y="{y}" width="{max(1, right - left):.0f}" height="10" fill="{colour}"/>'
                )
                parts.append(f'<text x="{right + 4:.0f}" y="{y + 9}" font-size="10">{ratio:.2f}</text>')
    style = 'font-family="sans-serif" font-size="12"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" {style}>'
    return "\n".join([opening_tag, *parts, "</svg>\n"])
