"""CSV tables and SVG charts, read back with the standard library's parsers."""

import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoturbo.charts import MAX_MARKED_POINTS, compute_ticks, render_chart, render_csv


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def parse_lines(svg):
    lines = ElementTree.fromstring(svg).iterfind("{*}polyline")
    return [
        np.array([pair.split(",") for pair in line.get("points").split()], float) for line in lines
    ]


def test_csv_has_the_union_of_the_columns_and_six_significant_digits():
    rows = [{"step": 1_000_001, "fid": 1 / 3, "seconds": None}, {"step": 2, "kid": -1e-7}]
    assert render_csv(rows) == "step,fid,seconds,kid\n1000001,0.333333,,\n2,,,-1e-07\n"


@pytest.mark.parametrize("name", ["=1+1", "+1", "-lr", "@run", " =1", "\t=1"])
def test_csv_keeps_a_name_that_looks_like_a_formula_as_text(name):
    assert parse_csv(render_csv([{"run": name}])) == [{"run": f"'{name}"}]


@given(st.text())
def test_csv_round_trips_any_other_text(suffix):
    name = f'a,"\n{suffix}'
    assert parse_csv(render_csv([{"run": name, "step": 1}])) == [{"run": name, "step": "1"}]


@given(st.lists(st.floats(-1e6, 1e6), min_size=1))
def test_ticks_are_few_evenly_spaced_round_numbers_that_span_the_values(values):
    ticks = compute_ticks(values)
    spacing = ticks[1] - ticks[0]
    assert 2 <= len(ticks) <= 7
    assert ticks[0] - 1e-6 <= min(values) <= max(values) <= ticks[-1] + 1e-6
    assert np.diff(ticks) == pytest.approx(spacing, rel=1e-4)
    assert f"{spacing:.2e}"[:4] in ("1.00", "2.00", "5.00")


def test_chart_places_points_where_the_axis_labels_say():
    rows = [{"step": 100, "fid": 30.0}, {"step": 250, "fid": 12.5}, {"step": 400, "fid": 8.0}]
    svg = render_chart("title", {"run": rows}, [("step", "fid")], 1)
    (points,) = parse_lines(svg)
    texts = ElementTree.fromstring(svg).findall("{*}text")
    for axis, column, anchor, offset in [(0, "step", "middle", 0), (1, "fid", "end", 4)]:
        labels = [text for text in texts if text.get("text-anchor") == anchor]
        positions = [float(label.get("xy"[axis])) - offset for label in labels]
        scale = np.polyfit(positions, [float(label.text) for label in labels], 1)
        expected = [row[column] for row in rows]
        assert np.polyval(scale, points[:, axis]) == pytest.approx(expected, abs=0.2)


def test_chart_omits_missing_values_and_keeps_every_panel_inside_the_view_box():
    series = {"a": [{"step": 1, "fid": 2.0, "seconds": None}, {"step": 2}], "b": []}
    svg = render_chart("title", series, [("step", "fid"), ("seconds", "fid"), ("step", "step")], 2)
    lines = parse_lines(svg)
    assert [len(line) for line in lines] == [1, 0, 0, 0, 2, 0]
    _, _, *size = map(float, ElementTree.fromstring(svg).get("viewBox").split())
    points = np.concatenate([line for line in lines if len(line)])
    assert (points > 0).all() and (points < size).all()


def test_chart_marks_points_only_on_short_lines():
    def count_markers(row_count):
        rows = [{"step": step} for step in range(row_count)]
        svg = render_chart("title", {"run": rows}, [("step", "step")], 1)
        return len(ElementTree.fromstring(svg).findall("{*}circle"))

    assert count_markers(MAX_MARKED_POINTS) == MAX_MARKED_POINTS
    assert count_markers(MAX_MARKED_POINTS + 1) == 0


def test_chart_escapes_markup_and_replaces_characters_that_xml_cannot_hold():
    svg = render_chart("<b>&", {"é\x01\udc80</text>": []}, [("step", "fid")], 1)
    texts = [text.text for text in ElementTree.fromstring(svg).iterfind("{*}text")]
    assert texts[:2] == ["<b>&", "● é??</text>"]
