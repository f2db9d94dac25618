"""What `GradientMonitor` costs on a GPU, as the software GPU counts it."""

import pytest

import tf_fusedopt as fo
from tests import softgpu
from tests.gpu.counted_step import waits_in
from tests.helpers import regression_data, small_model

pytestmark = pytest.mark.softgpu


def counts_of_an_epoch(callbacks, steps, jit_compile):
    model = small_model()
    model.compile(fo.FusedAdam(global_clipnorm=1.0), "mse", jit_compile=jit_compile)
    counted = []
    for samples in (2, steps, 2 * steps):  # The first traces.
        with softgpu.counting() as counts:
            model.fit(*regression_data(samples), batch_size=1, verbose=0, callbacks=callbacks)
        counted.append(counts)
    return counted[1:]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize("options", [{}, {"per_variable": True, "every": 100}])
def test_no_step_between_two_readings_waits(options, jit_compile):
    """Keras itself waits for each step's loss."""
    waits = []
    for callbacks in ([], [fo.GradientMonitor(**options)]):
        short, long = waits_in(counts_of_an_epoch(callbacks, 3, jit_compile))
        waits.append(long - short)
    assert waits[1] == waits[0] > 0
