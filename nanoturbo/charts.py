"""Line charts as SVG, and tables as CSV."""

import csv
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

type Row = Mapping[str, Any]

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "black", "grey"]
MAX_MARKED_POINTS = 50


def render_csv(rows: Sequence[Row]) -> str:
    def format_cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.6g}"
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # a spreadsheet would evaluate it as a formula
        return value

    text = io.StringIO()
    writer = csv.DictWriter(text, {key: None for row in rows for key in row}, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: format_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def compute_ticks(values: Sequence[float]) -> np.ndarray:
    """A few round numbers that span `values`."""
    minimum_spacing = max(max(values) - min(values), 1e-3) / 4
    magnitude = 10 ** math.floor(math.log10(minimum_spacing))
    spacing = min(m * magnitude for m in (1, 2, 5, 10) if m * magnitude >= minimum_spacing)
    first, last = math.floor(min(values) / spacing), math.floor(max(values) / spacing)
    return spacing * np.arange(first, last + 2)


def add_element(svg: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> None:
    attribute_strings = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    printable = "".join(c if c.isprintable() else "?" for c in text)  # XML cannot hold the others
    ElementTree.SubElement(svg, tag, attribute_strings).text = printable


def add_panel(
    svg: ElementTree.Element, series: list[Sequence[Row]], x: str, y: str, left: int, bottom: int
) -> None:
    """Plot column `y` against column `x`, with a line for each of `series`."""
    lines = [
        [(row[x], row[y]) for row in rows if None not in (row.get(x), row.get(y))]
        for rows in series
    ]
    points = list(itertools.chain(*lines))
    x_ticks = compute_ticks([0, *(point[0] for point in points)])
    y_ticks = compute_ticks([point[1] for point in points] or [0])
    add_element(svg, "text", f"{y} against {x}", x=left, y=bottom - 190, font_weight="bold")
    for tick, position in zip(x_ticks, np.linspace(left, left + 200, len(x_ticks)), strict=True):
        add_element(svg, "text", f"{tick:g}", x=position, y=bottom + 18, text_anchor="middle")
    for tick, position in zip(
        y_ticks, np.linspace(bottom, bottom - 180, len(y_ticks)), strict=True
    ):
        add_element(svg, "text", f"{tick:g}", x=left - 6, y=position + 4, text_anchor="end")
        add_element(svg, "path", d=f"M{left},{position}h200", stroke="#dddddd")
    for line, color in zip(lines, itertools.cycle(COLORS)):
        xs = np.interp([x for x, _ in line], x_ticks[[0, -1]], [left, left + 200]).round(1)
        ys = np.interp([y for _, y in line], y_ticks[[0, -1]], [bottom, bottom - 180]).round(1)
        coordinates = " ".join(f"{a},{b}" for a, b in zip(xs, ys, strict=True))
        add_element(svg, "polyline", points=coordinates, fill="none", stroke=color)
        if len(line) <= MAX_MARKED_POINTS:
            for a, b in zip(xs, ys, strict=True):
                add_element(svg, "circle", cx=a, cy=b, r=2.5, fill=color)


def render_chart(
    title: str,
    series: Mapping[str, Sequence[Row]],
    panels: Sequence[tuple[str, str]],
    column_count: int,
) -> bytes:
    """A grid with a panel for each (x column, y column), and a line in each for each series."""
    top = 45 + 18 * len(series)
    height = top + 240 * math.ceil(len(panels) / column_count)
    view_box = f"0 0 {max(600, 280 * column_count)} {height}"
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=view_box)
    svg.set("style", "font-family: sans-serif; font-size: 12px")
    add_element(svg, "rect", width="100%", height="100%", fill="white")
    add_element(svg, "text", title, x=10, y=18)
    for index, (name, color) in enumerate(zip(series, itertools.cycle(COLORS))):
        add_element(svg, "text", f"● {name}", x=10, y=38 + 18 * index, fill=color)
    for index, (x, y) in enumerate(panels):
        row, column = divmod(index, column_count)
        add_panel(svg, list(series.values()), x, y, 55 + 280 * column, top + 195 + 240 * row)
    return ElementTree.tostring(svg)
