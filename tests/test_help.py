"""`help()` is enough to use each public name."""

import ast
import inspect
import re
import textwrap

import keras
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import BASES, regression_data, small_model
from tf_fusedopt._core.optimizer import FusedOptimizer, checks_of

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (fo, hvd, hvd.callbacks, hvd.elastic)
    for name in module.__all__
    if callable(value := getattr(module, name)) and value.__module__.startswith("tf_fusedopt")
}
OPTIMIZERS = [
    cls
    for cls in PUBLIC.values()
    if inspect.isclass(cls) and issubclass(cls, FusedOptimizer) and cls not in BASES
]


def section(value, title):
    found = re.search(rf"^{title}:\n((?: .*\n?|\n)+)", inspect.getdoc(value) or "", re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


def test_each_public_name_has_an_example():
    assert len(PUBLIC) > 40
    assert [
        name for name, value in PUBLIC.items() if not ast.parse(section(value, "Example")).body
    ] == []


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_every_argument_of_an_optimizer_is_explained(cls):
    listed = re.findall(r"^([\w, ]+):", section(cls, "Args"), re.MULTILINE)
    explained = {name for names in listed for name in names.split(", ")}
    parameters = inspect.signature(cls).parameters.values()
    named = {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
    assert {"learning_rate", *named, *checks_of(cls)} - explained == set()


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_an_editor_finds_the_signature_in_the_source(cls):
    definition = ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))).body[0].args
    in_source = [each.arg for each in (*definition.args[1:], *definition.kwonlyargs)]
    assert in_source[0] == "learning_rate"
    assert in_source == list(inspect.signature(cls).parameters)[: len(in_source)]


ALONE = [
    cls
    for cls in (*OPTIMIZERS, fo.Quantized, fo.LocalUpdates, fo.SwapEMAWeights, fo.GradientMonitor)
    if "hvd." not in section(cls, "Example")
]


@pytest.mark.sweep(10)
@pytest.mark.parametrize("cls", ALONE)
def test_the_example_runs(cls):
    model, (x, y) = small_model(), regression_data(16)
    names = {"fo": fo, "keras": keras, "tf": tf, "model": model, "x": x, "y": y}
    exec(section(cls, "Example"), names)
    assert isinstance(names.get("optimizer") or model.optimizer, FusedOptimizer)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("base", BASES[::-1])
def test_the_example_of_a_base_trains(base):
    names, model = {"fo": fo, "keras": keras, "tf": tf}, small_model()
    exec(section(base, "Example"), names)
    model.compile(list(names.values())[-1](0.02), "mse", run_eagerly=True)
    first, *_, last = model.fit(*regression_data(), epochs=3, verbose=0).history["loss"]
    assert last < first
