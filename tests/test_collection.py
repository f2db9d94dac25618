"""No test is lost to its file's name."""

import re

from tests.helpers import ROOT


def test_every_file_with_a_test_is_collected(pytestconfig):
    holding = [
        path
        for path in (ROOT / "tests").rglob("*.py")
        if re.search(r"^\s*def test_", path.read_text(), re.MULTILINE)
    ]
    assert any(path.name.startswith("on_ranks_") for path in holding)
    patterns = pytestconfig.getini("python_files")
    assert [path for path in holding if not any(map(path.match, patterns))] == []
