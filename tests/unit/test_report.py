"""`report`: the page, the run's chapter, and the index of runs."""

import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support import FAST, FORMAT_1, ROOT, cli

from workbench.reports.book import write_index
from workbench.reports.report import page, write_report
from workbench.runs.reader import Run, run_folders
from workbench.runs.schema import Judged, Proposed, Resumed, Settings
from workbench.runs.writer import Writer

HOSTILE = '</title></style></pre>"><script>alert(1)</script><img src=//example.invalid/x> ``` `<script>` ![a](b)'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "results" / "a run")


def add_winner(writer, words, speedup):
    number = writer.run.agent_rounds + 1
    evaluation = writer.run.evaluation(3)
    figures = {"speedup": speedup, "time_us": evaluation.time_us * evaluation.speedup / speedup}
    finding = evaluation.findings[0].model_copy(update={"message": words})
    evaluation = evaluation.model_copy(update=figures | {"warnings": [words], "findings": [finding]})
    writer.write(number, "kernel.py", f"{FAST}# {words}\n")
    writer.write(number, "reply.md", words)
    writer.write(number, "evaluation.json", evaluation.model_dump_json())
    writer.append(Proposed(round=number, parent=writer.run.best.number, idea=words, plan=words))
    writer.append(
        Judged(round=number, verdict="pass", evidence="estimated", improved=True, roofline_share=0.5, **figures)
    )


def test_the_page_and_the_chapter_of_an_old_run(folder):
    result = cli("report", "latest", "--json", cwd=folder.parents[1])
    assert (result.returncode, result.data["report"]) == (0, "results/a run/report.html")
    found = Page((folder / "report.html").read_text())
    for words in (
        *("5.91x", "not measured", "Speedup by round (estimated)", "The path to the roofline", "Gain against dollars"),
        *("The plan for one pass.", "e = tl.exp(x - tl.max(x, 0))", "keep all 132 SMs busy", "NaN", "3,000 in"),
        *("rows=16 cols=512", "The reply held no kernel", "triton", "+491.0%"),
    ):
        assert words in found.text
    assert {link.removeprefix("#") for link in found.values("href", "src")} - {"data:,"} <= set(found.values("id"))

    chapter = Page(MarkdownIt("commonmark").enable("table").render((folder / "README.md").read_text()))
    assert len(chapter.values("src")) == 4 and all((folder / name).exists() for name in chapter.values("href", "src"))
    assert "workbench replay ." in chapter.text and "+    e = tl.exp(x - tl.max(x, 0))" in chapter.text


def test_the_published_runs_report():
    pages = [page(Run(folder)) for folder in run_folders(ROOT / "results")]
    assert any("The path across the roofline" in each and "989 TFLOP/s" in each for each in pages)


def test_words_from_a_model_stay_text_everywhere(folder):
    with Writer(folder) as writer:
        writer.append(Resumed(settings=Settings(agent=HOSTILE, hint=HOSTILE), agent_description=HOSTILE))
        add_winner(writer, HOSTILE, 7)
        writer.publish()
    write_index(folder.parent, [writer.run])
    render = MarkdownIt("commonmark").enable("table").render
    for html in (
        write_report(writer.run).read_text(),
        (folder.parent / "index.html").read_text(),
        *(render((place / "README.md").read_text()) for place in (folder, folder.parent)),
    ):
        found = Page(html)
        assert "script" not in found.tags and HOSTILE in found.text
        assert all(source.startswith("charts/") for source in found.values("src"))
    assert f"# {HOSTILE}" in Page(page(writer.run)).text
    assert "<script>" in "".join(ElementTree.parse(folder / "charts" / "speedup.svg").getroot().itertext())


@pytest.mark.parametrize("lines", [0, 1, 2, 5])
def test_a_run_that_was_cut_short_reports(lines, folder):
    log = folder / "log.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:lines]))
    (folder / "best.py").unlink()
    for later in sorted((folder / "rounds").iterdir())[(lines + 1) // 2 :]:  # A kill comes before these are made.
        shutil.rmtree(later)
    text = Page(write_report(Run(folder)).read_text()).text
    assert "Not finished" in text and ("No kernel has passed" in text) == (lines < 2)


def test_an_edit_is_shown_and_kept(folder):
    (folder / "best.py").write_text("mine")
    assert "best.py is not the kernel that round 3 judged" in write_report(Run(folder)).read_text()
    assert (folder / "best.py").read_text() == "mine"


def test_the_index_compares_agents_with_the_control(folder):
    def variant(name, agent, speedup=None, **fields):
        other = shutil.copytree(folder, folder.with_name(name))
        info = json.loads((other / "run.json").read_text())
        (other / "run.json").write_text(json.dumps(info | {"settings": info["settings"] | {"agent": agent}} | fields))
        with Writer(other) as writer:
            add_winner(writer, "faster", speedup) if speedup else None

    variant("control", "builtin")
    variant("better", "outside:me", speedup=1.5 * Run(folder).result.speedup)
    variant("newer", "outside:me", versions={"cost model": "another"})
    variant("damaged", "builtin")
    (folder.with_name("damaged") / "rounds/003/evaluation.json").write_text("{")
    result = cli("report", "--all", "--out", folder.parent)
    assert result.returncode == 2 and "damaged" in result.stdout
    index = (folder.parent / "README.md").read_text()
    rows = [row.split(" | ") for row in re.findall(r"^\| \[(.*)", index, re.MULTILINE)]
    assert [(row[0].partition("]")[0], row[6]) for row in rows] == [
        *(("better", "1.50x"), ("a run", "1.00x"), ("control", "control"), ("newer", "no control"))
    ]
    assert "(a%20run/README.md)" in index and "a%20run/report.html" in (folder.parent / "index.html").read_text()

    (folder.parent / "README.md").write_text("My own notes.")
    assert "would overwrite" in cli("report", "--all", "--out", folder.parent).stderr
    assert (folder.parent / "README.md").read_text() == "My own notes."
