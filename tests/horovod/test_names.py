"""Each public name of the installed Horovod is here with its arguments, or says why it is not."""

import importlib
import inspect
import types

import pytest

import tf_fusedopt.horovod as hvd

MODULES = {
    **{f"horovod.{name}": hvd for name in ("tensorflow", "tensorflow.keras", "keras")},
    **{f"horovod.{name}.callbacks": hvd.callbacks for name in ("tensorflow.keras", "keras")},
    **{f"horovod.{n}.elastic": hvd.elastic for n in ("tensorflow", "tensorflow.keras", "keras")},
}
SUBMODULES = {"callbacks", "elastic", "data"}


def is_borrowed(value, module):
    return inspect.isroutine(value) and value.__module__ != module.__name__


def public_names(module):
    """Without what it has imported from other packages, or a submodule from the main one."""
    is_main = MODULES[module.__name__] is hvd
    for name, value in vars(module).items():
        is_module = isinstance(value, types.ModuleType)
        home = getattr(value, "__module__", "horovod")
        is_horovods = home.startswith("horovod") and (is_main or not is_borrowed(value, module))
        if not name.startswith("_") and (name in SUBMODULES if is_module else is_horovods):
            yield name, value


def named_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("path", MODULES)
def test_every_name(path):
    names, faults = dict(public_names(importlib.import_module(path))), []
    assert len(names) >= 4
    for name, theirs in names.items():
        try:
            ours = getattr(MODULES[path], name)
        except AttributeError as error:
            if "does not offer" not in str(error):
                faults.append(name)
            continue
        if (inspect.isfunction(theirs) or inspect.isclass(theirs)) and ours is not theirs:
            parameters = set(inspect.signature(ours).parameters)
            if "tensor" in parameters:  # on_ranks_collectives.py calls it by this name too.
                parameters.add("value")
            if missing := set(named_arguments(theirs)) - parameters:
                faults.append((name, missing))
    assert faults == []


def test_a_name_of_tensorflow_1_gives_the_alternative():
    with pytest.raises(AttributeError, match=r"TensorFlow 1\. Use `hvd.broadcast_variables`"):
        hvd.BroadcastGlobalVariablesHook  # noqa: B018
    with pytest.raises(RuntimeError, match=r"Use `hvd.broadcast_variables`"):
        hvd.broadcast_global_variables(0)
