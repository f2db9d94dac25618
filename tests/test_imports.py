"""The package can be read from the bottom up."""

import ast
import graphlib
import inspect
import re

import pytest

import tf_fusedopt as fo
from tests.helpers import ROOT, run_code
from tf_fusedopt._core.optimizer import FusedOptimizer

# As in docs/architecture.md. Each imports only those before it.
LAYERS = [
    "_version",
    "_contexts",
    "_compat",
    "_arguments",
    "_public",
    "_backends",
    "_state",
    "_graph",
    "_step",
    "_distributed",
    "_saving",
    "_core",
    "_optimizers",
    "_keras",
    "__init__",
    "horovod",
    "_commands",
    "__main__",
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in (ROOT / "tf_fusedopt").rglob("*.py")
}


def imported_by(source):
    """Also counts the imports inside functions, and those that only a type checker makes."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import would go unseen."
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for path in paths:
            parent = path.rpartition(".")[0]
            modules = path, f"{path}.__init__", parent, f"{parent}.__init__"
            found.add(next((module for module in modules if module in SOURCES), None))
    return found - {None}


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("import tf_fusedopt._core.engine", "tf_fusedopt._core.engine"),
        ("import tf_fusedopt as fo", "tf_fusedopt.__init__"),
        ("from tf_fusedopt import FusedSGD", "tf_fusedopt.__init__"),
        ("def f():\n    from tf_fusedopt._core import engine", "tf_fusedopt._core.engine"),
    ],
)
def test_every_form_of_import_is_seen(source, module):
    assert imported_by(source) == {module}


def test_imports_have_no_cycle_and_run_one_way():
    graph = {name: imported_by(source) for name, source in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()
    for name, imported in graph.items():
        below = LAYERS[: LAYERS.index(name.split(".")[1]) + 1]
        assert [module for module in imported if module.split(".")[1] not in below] == [], name


def test_nothing_reads_the_call_stack():
    reads = re.compile(r"_getframe|currentframe|inspect\.stack|f_back|f_locals|_stack\(")
    assert [name for name, source in SOURCES.items() if reads.search(source)] == []


def test_one_matcher_places_all_saved_state():
    placing = [name for name, source in SOURCES.items() if "resharding.restore" in source]
    importing = [
        name
        for name, source in SOURCES.items()
        if "tf_fusedopt._saving.resharding" in imported_by(source)
    ]
    assert placing == importing == ["tf_fusedopt._saving.loading"]


OPTIMIZERS = [
    cls
    for cls in map(vars(fo).get, fo.__all__)
    if inspect.isclass(cls) and issubclass(cls, FusedOptimizer)
]


def test_a_rule_has_at_most_three_bases_of_ours():
    for cls in OPTIMIZERS:
        ours = [base for base in cls.__mro__[1:] if base.__module__.startswith("tf_fusedopt")]
        assert len(ours) <= 3, cls


def test_no_code_outside_the_optimizers_knows_a_rule():
    rules = re.compile(
        "ada(delta|factor|grad|m)|dgc|ftrl|lamb\\b|(?<!sca)lars|lion|muon|rmsprop|schedule_?free",
        re.I,
    )
    # The commands are programs that use the package.
    users = ("_optimizers", "__init__", "_commands")
    found = set()
    for name, source in SOURCES.items():
        for node in () if name.split(".")[1] in users else ast.walk(ast.parse(source)):
            word = (
                getattr(node, "id", None)
                or getattr(node, "attr", None)
                or getattr(node, "name", None)
            )
            if isinstance(node, ast.Constant) and re.fullmatch(r"\w+", str(node.value)):
                word = str(node.value)
            if word and rules.search(word):
                found.add((name, word))
    # That is Keras's class.
    assert found == {("tf_fusedopt._core.any_optimizer", "RMSprop")}


def test_the_horovod_package_reads_no_private_attribute_of_ours():
    horovods_own = {"_basics", "_get_process_set_ids_and_ranks"}
    for path in (ROOT / "tf_fusedopt/horovod").glob("*.py"):
        private = {
            node.attr
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute)
            and node.attr.startswith("_")
            and not node.attr.endswith("__")
            and getattr(node.value, "id", None) != "self"
        }
        assert private <= horovods_own, path


def test_only_the_index_walks_a_graph():
    walking = {
        path.name
        for path in (ROOT / "tf_fusedopt").rglob("*.py")
        if re.search(
            r"(?<!len\(graph)\.get_operations\(|as_graph_def\(|\.captures", path.read_text()
        )
    }
    assert walking == {"index.py"}


def test_importing_replaces_five_methods_of_keras():
    code = """
        import inspect, sys, keras, horovod.tensorflow.keras

        modules = [each for name, each in sys.modules.items() if name.startswith("keras.src")]
        classes = {c for each in modules for c in vars(each).values() if inspect.isclass(c)}
        before = {(c, n): v for c in classes for n, v in vars(c).items() if inspect.isfunction(v)}
        import tf_fusedopt.horovod

        now = {(c, n): v for c in classes for n, v in vars(c).items() if inspect.isfunction(v)}
        print(sorted(name for (c, name), each in now.items() if before.get((c, name)) is not each))
    """
    assert run_code(code).strip() == "['apply', 'compile', 'fit', 'load_weights', 'set_weights']"
