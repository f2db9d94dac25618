"""The manual's links, figures, signatures and code.

Every block that is fenced as python runs, after the setup that the first guide shows. A page's
blocks run in order and share their names, as in a notebook. The exception is a block that starts
Horovod or several workers: it is a script of its own, which runs in two real processes.

A block must not warn, unless a comment in it says `# Warns: <pattern>`. A text block after
`<!-- output -->` holds lines that the block before it must print, apart from the values of numbers
like 1.00e-03, which depend on the random weights.
"""

import ast
import contextlib
import inspect
import json
import re
import socket
import warnings
from dataclasses import dataclass

import pytest

import tf_fusedopt as fo
from benchmarks import __main__ as benchmarks
from tests.helpers import ROOT, finish, start_python
from tf_fusedopt._core.optimizer import FusedOptimizer

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
FENCED = re.compile(r"^(<!-- output -->\n)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose_of(page)):
        yield (page.parent / name).resolve() if name else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{name_of(page)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert set(DOCS.rglob("*.md")) - linked == set()


def test_the_pages_that_messages_and_docstrings_name_exist():
    sources = (ROOT / "tf_fusedopt").rglob("*.py")
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert "docs/api.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_benchmark_has_its_figures_on_one_page():
    text = "".join(page.read_text() for page in PAGES)
    found = re.findall(r"<!-- figures: (\S+) -->\n\n[^<]+<!-- end -->", text)
    assert sorted(found) == sorted(benchmarks._COMMANDS)


def test_new_figures_replace_only_their_own(tmp_path):
    template = (
        "<!-- figures: a -->\n\n{}\n\n<!-- end -->\nText\n<!-- figures: b -->\n<!-- end -->\n"
    )
    page = tmp_path / "guides" / "page.md"
    page.parent.mkdir()
    page.write_text(template.format("old"))
    benchmarks.write_into_docs("a", "new\n", tmp_path)
    assert page.read_text() == template.format("new")


# Signatures

API = (DOCS / "api.md").read_text()
SIGNATURES = dict(re.findall(r"^\| \[?`fo\.(\w+)`\S* \| `([^`]+)` \|", API, re.MULTILINE))
METHODS = dict(re.findall(r"^\| `(\w+)\(([^`]*)\)` \|", API, re.MULTILINE))


def parameters_in(text):
    return parameters_of(eval(f"lambda {text}: None"))


def parameters_of(function):
    """Without `self` and `**options`."""
    return {
        name: (parameter.default, parameter.kind)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and parameter.kind is not parameter.VAR_KEYWORD
    }


def common_arguments():
    """Keras's, which a sentence names, and the defaults of ours, which are in a table."""
    section = API.partition("### Common arguments")[2].partition("###")[0]
    sentence, _, table = section.partition("|")
    first_cells = "".join(re.findall(r"^\| (`.+?) \|", table, re.MULTILINE))
    ours = parameters_in(", ".join(["*", *re.findall(r"`(.+?)`", first_cells)]))
    return re.findall(r"`(\w+)`", sentence), ours


def test_the_api_page_has_every_public_name():
    assert [name for name in fo.__all__ if f"`fo.{name}`" not in API] == []
    bases = {"ElementwiseOptimizer", "TensorOptimizer", "MatrixOptimizer", "Slot"}
    assert set(SIGNATURES) == set(fo.__all__) - bases


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_the_real_one(name):
    documented, real = parameters_in(SIGNATURES[name]), parameters_of(getattr(fo, name))
    of_keras, ours = common_arguments()
    left_out = {*of_keras, *ours} - set(documented)
    assert list(documented.items()) == [item for item in real.items() if item[0] not in left_out]


def test_the_common_arguments_are_the_real_ones():
    of_keras, ours = common_arguments()
    real = parameters_of(FusedOptimizer.__init__) | {"lazy": parameters_of(fo.FusedAdam)["lazy"]}
    assert {name: real[name] for name in ours} == ours
    assert set(real) == {"learning_rate", *of_keras, *ours}


def test_the_methods_are_the_real_ones():
    assert len(METHODS) >= 6
    for name, text in METHODS.items():
        assert parameters_in(text) == parameters_of(getattr(fo.FusedLAMB, name)), name


def test_the_arguments_of_a_slot_are_the_real_ones():
    guide = (DOCS / "guides" / "write-a-rule.md").read_text()
    documented = ", ".join(re.findall(r"^\| `(\w+=[^`]+)` \|", guide, re.MULTILINE))
    assert parameters_in(documented) == parameters_of(fo.Slot)


# Code


@dataclass
class Block:
    page: str
    line: int
    code: str
    output: str = ""

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def launcher(self):
        """What must start the processes that this block needs, if it needs several."""
        for launcher, call in [
            ("horovodrun", "hvd.elastic.run"),
            ("ranks", "hvd.init()"),
            ("workers", "MultiWorkerMirroredStrategy("),
        ]:
            if call in self.code:
                return launcher
        return None


def blocks_of(page):
    text, blocks = page.read_text(), []
    for match in FENCED.finditer(text):
        is_output, indent, language, body = match.groups()
        body = re.sub(f"^{indent}", "", body, flags=re.MULTILINE)
        if is_output:
            blocks[-1].output = body
        elif language in ("python", "py"):
            blocks.append(Block(page.name, text.count("\n", 0, match.start(4)) + 1, body))
    return blocks


SETUP = blocks_of(DOCS / "guides" / "choose-an-optimizer.md")[0]
SCRIPTS = [block for page in PAGES for block in blocks_of(page) if block.launcher]
NOTEBOOKS = {
    name_of(page): blocks
    for page in PAGES
    if (blocks := [block for block in blocks_of(page) if not block.launcher])
}


def lines_of(output):
    return set(re.sub(r"\d\.\d+e[+-]\d+", "a number", output).splitlines())


def run_in_order(blocks, capsys):
    """Returns the names that the blocks leave."""
    names = {"__name__": "__main__"}
    exec(SETUP.code, names)
    names["model"] = names["build_model"]()
    for block in blocks:
        tree = ast.increment_lineno(ast.parse(block.code), block.line - 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            exec(compile(tree, block.page, "exec"), names)
        warned = [str(each.message) for each in caught if each.category is UserWarning]
        expected = re.findall(r"# Warns: (.+)", block.code)
        assert len(warned) == len(expected), f"{block} warns: {warned}"
        assert all(map(re.search, expected, warned)), f"{block} warns: {warned}"
        printed = capsys.readouterr().out
        assert lines_of(block.output) <= lines_of(printed), f"{block} prints:\n{printed}"
    return names


@pytest.mark.parametrize("page", NOTEBOOKS)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_in_order(NOTEBOOKS[page], capsys)
    if "strategy" in names:
        assert names["strategy"].num_replicas_in_sync > 1


@pytest.mark.parametrize(
    ("code", "output", "error"),
    [
        ("fo.FusedAdam(beta1=0.9)", "", "beta1"),
        ("import warnings; warnings.warn('Unused')", "", "warns: .'Unused'"),
        ("model.name  # Warns: Unused", "", r"warns: \[\]"),
        ("print(model.name)", "cnn\n", "prints:\n *mlp"),
    ],
)
def test_a_wrong_block_fails(code, output, error, capsys):
    with pytest.raises((AssertionError, TypeError, ValueError), match=error):
        run_in_order([Block("page.md", 1, code, output)], capsys)


def on_two_workers(script):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in held]}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            workers.append(start_python(script, TF_CONFIG=config))
            stack.callback(workers[-1].kill)
        return "".join(map(finish, workers))


@pytest.mark.long
@pytest.mark.parametrize("block", SCRIPTS, ids=str)
def test_a_script_trains_in_two_processes(block, tmp_path, monkeypatch):
    # These need Horovod, which the other tests do not.
    from benchmarks.ranks import outputs_of, run_ranks
    from tests.horovod.test_elastic import horovodrun

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The machine may lack a GPU for each.
    script = tmp_path / "train.py"
    script.write_text(
        f"import os; os.chdir({str(tmp_path)!r})\n{SETUP.code}\n{block.code}\n"
        "print('Bytes sent:', int(model.optimizer.bytes_sent))\n"
    )
    if block.launcher == "horovodrun":
        output = horovodrun(tmp_path, script)
    elif block.launcher == "ranks":
        output = "".join(outputs_of(run_ranks(2, [script], seconds=600)))
    else:
        output = on_two_workers(script)
    assert len(re.findall("Bytes sent: [1-9]", output)) == 2, output
