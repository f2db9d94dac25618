import re

from benchmarks import __main__ as benchmarks
from tests.helpers import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {name}#{anchor}"


def test_every_benchmark_has_its_figures_on_one_page():
    text = "".join(page.read_text() for page in PAGES)
    found = re.findall(r"<!-- figures: (\S+) -->\n\n[^<]+<!-- end -->", text)
    assert sorted(found) == sorted(benchmarks._COMMANDS)


def test_new_figures_replace_only_their_own(tmp_path):
    template = (
        "<!-- figures: a -->\n\n{}\n\n<!-- end -->\nText\n<!-- figures: b -->\n<!-- end -->\n"
    )
    (tmp_path / "page.md").write_text(template.format("old"))
    benchmarks.write_into_docs("a", "new\n", tmp_path)
    assert (tmp_path / "page.md").read_text() == template.format("new")
