"""The frame and the charts of the offline pages."""

from workbench.pages.frame import render


def test_a_page_shows_its_values_as_text(tmp_path):
    (tmp_path / "page.html.j2").write_text(
        '{% extends "frame.html.j2" %}{% import "parts.html.j2" as parts %}{% block title %}{{ name }}{% endblock %}'
        "{% block body %}{{ parts.table((['kernel'], [[name]])) }}{{ parts.tile(name, 'a') }}{% endblock %}"
    )
    page = render(tmp_path / "page.html.j2", name="<script>\x1b")
    assert page.count("&lt;script&gt;") == 3 and "<script" not in page and "\x1b" not in page
    assert "default-src 'none'" in page and "prefers-color-scheme: dark" in page
