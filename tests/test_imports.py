"""The package can be read from the bottom up."""

import ast
import graphlib
import re

from tests.helpers import ROOT, run_code

PARTS = [
    *(
        "_keras_2",
        "_interrupts",
        "_context",
        "_compat_names",
        "_compat",
        "_compat_saving",
        "_compat_multi",
        "_compat_collectives",
        "_compat_functions",
        "_ops",
        "_state",
        "_graph",
        "_step",
    ),
    *("_distribution", "_optimizer", "_rules", "_fit", "horovod", "_commands"),
]


def import_graph():
    """Also counts the imports that only a type checker makes."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "tf_fusedopt").rglob("*.py")
    }
    return {
        name: paths.keys()
        & {
            module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for module in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
        for name, path in paths.items()
    }


def test_imports_have_no_cycle_and_run_one_way():
    graph = import_graph()
    assert "tf_fusedopt._step.replica" in graph["tf_fusedopt._distributed.exchanges.base"]
    graphlib.TopologicalSorter(graph).prepare()
    for name, imported in graph.items():
        if (part := name.split(".")[1]) in PARTS:
            below = PARTS[: PARTS.index(part) + 1]
            assert [each for each in imported if each.split(".")[1] not in below] == [], name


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


def test_importing_replaces_four_methods_of_keras():
    code = """
        import inspect, sys, keras, horovod.tensorflow.keras

        modules = [each for name, each in sys.modules.items() if name.startswith("keras.src")]
        classes = {c for each in modules for c in vars(each).values() if inspect.isclass(c)}
        before = {(c, n): v for c in classes for n, v in vars(c).items() if inspect.isfunction(v)}
        import tf_fusedopt.horovod

        now = {(c, n): v for c in classes for n, v in vars(c).items() if inspect.isfunction(v)}
        print(sorted(name for (c, name), each in now.items() if before.get((c, name)) is not each))
    """
    assert run_code(code).strip() == "['compile', 'fit', 'load_weights', 'set_weights']"
