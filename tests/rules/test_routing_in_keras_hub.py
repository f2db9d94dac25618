"""Muon's choice of matrices in keras-hub's models, which need the oldest environment."""

import json
import subprocess

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.long

SCRIPT = """
import json
import keras, keras_hub, numpy as np
import tf_fusedopt as fo

hub, found = keras_hub.models, {}
sizes = dict(vocabulary_size=50, num_layers=2, hidden_dim=16, intermediate_dim=40)
grouped = dict(num_query_heads=4, num_key_value_heads=2, **sizes)
BACKBONES = {
    "gpt2": lambda: hub.GPT2Backbone(num_heads=4, max_sequence_length=8, **sizes),
    "bert": lambda: hub.BertBackbone(num_heads=4, max_sequence_length=8, **sizes),
    "gemma": lambda: hub.GemmaBackbone(head_dim=6, **grouped),
    "llama": lambda: hub.LlamaBackbone(**grouped),
}
TASKS = {
    "gpt2": hub.GPT2CausalLM,
    "bert": lambda backbone: hub.BertTextClassifier(backbone, num_classes=5),
    "gemma": hub.GemmaCausalLM,
    "llama": hub.LlamaCausalLM,
}
for name, make in BACKBONES.items():
    for lora in (False, True):
        backbone = make()
        if lora:
            backbone.enable_lora(4)
        model, optimizer = TASKS[name](backbone), fo.Muon(implementation="native")
        loss = keras.losses.SparseCategoricalCrossentropy(True)
        model.compile(optimizer, loss, jit_compile=False, run_eagerly=True)
        x = {key: np.ones((2, 8), "int32") for key in model.input}
        assert np.isfinite(model.fit(x, np.ones(model(x).shape[:-1]), verbose=0).history["loss"])
        built = optimizer._engine.built
        found[name + "-lora" * lora] = [
            (variable.path, matrix and matrix.shape)
            for variable, matrix in zip(built.variables, built.layout.matrices)
            if len(variable.shape) > 1
        ]
print(json.dumps(found))
"""
PLAIN_BLOCK = [[16, 16]] * 4 + [[16, 40], [40, 16]]
# Gemma keeps its attention's kernels as [heads, width, head size], and halves `intermediate_dim`.
EXPECTED = {
    "gpt2": PLAIN_BLOCK * 2,
    "bert": [*PLAIN_BLOCK * 2, [16, 16]],  # With the pooler.
    "gemma": [[16, 24], [16, 12], [16, 12], [24, 16], [16, 20], [16, 20], [20, 16]] * 2,
    "llama": [[16, 16], [16, 8], [16, 8], [16, 16], [16, 40], [16, 40], [40, 16]] * 2,
}


@pytest.fixture(scope="module")
def found():
    command = [ROOT / ".venv-oldest/bin/python", "-c", SCRIPT]  # `make test-all` makes it.
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_every_kernel_of_the_blocks_is_a_matrix_and_no_factor_of_lora_is(found):
    for name, expected in EXPECTED.items():
        assert sorted(shape for _, shape in found[name] if shape) == sorted(expected), name
        others = [path for path, shape in found[name] if not shape]
        assert all(path.endswith(("embeddings", "bias", "logits/kernel")) for path in others)
        factors = [shape for path, shape in found[f"{name}-lora"] if "lora" in path]
        assert factors == [None] * 8, name
