"""The checks that stand between a GPU and its first step."""

import pytest
import tensorflow as tf

from tests import softgpu
from tf_fusedopt._backends import self_check
from tf_fusedopt._commands import check


@pytest.mark.softgpu
def test_under_xla_it_reaches_a_graphs_capture_and_update():
    with softgpu.counting() as counts:
        assert self_check.quick_check("GPU:0", jit_compile=True) is None
    assert counts.our_launches_in_graphs > 0
    assert counts.totals["captures"] > 0
    assert counts.totals["graph_updates"] > 0


@pytest.mark.softgpu
def test_it_sees_a_graph_that_keeps_its_old_addresses():
    with softgpu.losing_graph_updates():
        assert self_check.quick_check("GPU:0", jit_compile=False) is None
        assert "under XLA" in self_check.quick_check("GPU:0", jit_compile=True)


@pytest.mark.gpu
def test_check_passes_through_xla(monkeypatch, capsys):
    """On one GPU: test_selection.py has the command in a process of its own, and the CPU."""
    first = tf.config.list_logical_devices("GPU")[:1]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda: first)
    assert check.check()
    output = capsys.readouterr().out
    assert "GPU:0, without XLA: native matches portable" in output
    assert "GPU:0, with XLA: native matches portable" in output
