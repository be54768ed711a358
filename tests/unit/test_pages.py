"""The frame and the charts of the offline pages."""

import math
import random
from xml.etree import ElementTree

import pytest

from workbench.pages.chart import BOTTOM, TOP, Axis, Point, Series, svg
from workbench.pages.frame import render


def test_a_page_shows_its_values_as_text(tmp_path):
    (tmp_path / "page.html.j2").write_text(
        '{% extends "frame.html.j2" %}{% import "parts.html.j2" as parts %}{% block title %}{{ name }}{% endblock %}'
        "{% block body %}{{ parts.table((['kernel'], [[name]])) }}{{ parts.tile(name, 'a') }}{% endblock %}"
    )
    page = render(tmp_path / "page.html.j2", name="<script>\x1b")
    assert page.count("&lt;script&gt;") == 3 and "<script" not in page and "\x1b" not in page
    assert "default-src 'none'" in page and "prefers-color-scheme: dark" in page


def test_a_chart_is_valid_svg_and_puts_each_point_where_its_axes_say():
    chance = random.Random(0)
    for _ in range(50):
        log, size = chance.random() < 0.5, 10 ** chance.uniform(-3, 4)
        values = [size * 10 ** chance.uniform(0, chance.choice([0, 0.1, 3])) for _ in range(chance.randint(1, 4))]
        series = [Series("<a&b>", [Point(place, value, "</title>") for place, value in enumerate(values)])]
        root = ElementTree.fromstring(svg("t", Axis("x", whole=True), Axis("y", log, write=repr), series, inline=False))
        labels = root.findall("{*}text[@text-anchor='end']")
        (low, low_at), (high, high_at) = ((float(each.text), float(each.get("y"))) for each in (labels[0], labels[-1]))
        warp = math.log if log else float
        expected = [low_at + (high_at - low_at) * (warp(v) - warp(low)) / (warp(high) - warp(low)) for v in values]
        drawn = [float(each.get("cy")) for each in root.findall("{*}g/{*}g/{*}circle")]
        assert drawn == pytest.approx(expected, abs=0.5) and all(TOP <= at <= BOTTOM for at in drawn)
