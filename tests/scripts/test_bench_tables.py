"""The benchmarks' writer of tables, on a copy of the real pages."""

import re
import shutil
from xml.etree import ElementTree

import pytest

from bench.common import ROOT, compare_rates
from bench.tables import HEADLINES, PAGE, Table, read, record, summarize, write

SETUP = ["Some CPU, 2 threads", "kbit 1.0 (commit abc)", "llama.cpp def"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", PAGE):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def row(model, rate, task="Decode"):
    rates = compare_rates("llama.cpp", [rate, 2 * rate, 4 * rate], [10, 10, 10])
    return {"Model": model, "Task": task, **rates}


def test_a_run_replaces_only_its_models_rows(root):
    outside = re.compile(r"<!-- bench:serving -->.*<!-- /bench:serving -->", re.S)
    before = outside.sub("", (root / PAGE).read_text())
    record(root, "serving", Table([row("a", 10), row("a", 10, "Prefill")], SETUP))
    record(root, "serving", Table([row("b", 20)], SETUP))
    record(root, "serving", Table([row("a", 30)], SETUP))
    assert read(root / PAGE, "serving") == Table([row("a", 30), row("b", 20)], SETUP)
    assert outside.sub("", (root / PAGE).read_text()) == before


def test_a_table_never_mixes_setups(root):
    record(root, "serving", Table([row("a", 10)], SETUP))
    other = Table([row("b", 20)], [SETUP[0], "kbit 1.0 (commit 123)", SETUP[2]])
    record(root, "serving", other)
    assert read(root / PAGE, "serving") == other


def test_the_readme_and_the_chart_follow(root):
    for name in HEADLINES:
        write(root / PAGE, name, Table())
    record(root, "throughput", Table([row("a<b", 600)], SETUP))
    readme = (root / "README.md").read_text()
    assert "| a<b | Decode | 1,200 | llama.cpp | 10.0 | 120.00× |" in readme
    assert "Measured on Some CPU, 2 threads; kbit 1.0 (commit abc); llama.cpp def." in readme
    texts = list(ElementTree.parse(root / "docs/speed.svg").getroot().itertext())
    assert {"a<b: Decode (llama.cpp)", "120.00×"} <= set(texts)


def test_the_committed_summary_matches_the_committed_tables(root):
    summarize(root)
    for name in ("README.md", "docs/speed.svg"):
        assert (root / name).read_text() == (ROOT / name).read_text()


def test_every_table_has_its_place():
    scripts = "".join(file.read_text() for file in ROOT.glob("bench/*.py"))
    names = set(re.findall(r'(?:report\(|race_transformers\(options, )"(\w+)"', scripts))
    for name in re.findall(r'table_for\("(\w+)"', scripts):
        names |= {name, f"{name}_random"}
    assert names == set(re.findall(r"<!-- bench:(\w+) -->", (ROOT / PAGE).read_text()))
    for name in names:
        read(ROOT / PAGE, name)


def test_a_page_without_markers_is_left_alone(root):
    with pytest.raises(SystemExit, match="bench:unknown"):
        record(root, "unknown", Table([row("a", 10)], SETUP))
    assert (root / PAGE).read_text() == (ROOT / PAGE).read_text()
