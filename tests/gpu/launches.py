"""On the software GPU, a test of gpu_sample.txt fails unless it launches our kernels."""

import pytest

from tests import softgpu
from tf_fusedopt._backends import self_check


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (softgpu.is_in_use() and pyfuncitem.get_closest_marker("sampled")):
        return (yield)
    quick_check, of_self_checks = self_check.quick_check, []

    def counted_check(*arguments):
        with softgpu.counting() as counts:
            of_self_checks.append(counts)
            return quick_check(*arguments)

    with pytest.MonkeyPatch.context() as patch, softgpu.counting() as counts:
        patch.setattr(self_check, "quick_check", counted_check)
        result = yield
    assert counts.totals["faults"] == 0
    assert counts.our_launches > sum(each.our_launches for each in of_self_checks), (
        "None of our kernels was launched."
    )
    if "xla" in pyfuncitem.nodeid:
        in_self_checks = sum(each.totals["graph_launches"] for each in of_self_checks)
        assert counts.totals["graph_launches"] > in_self_checks, "No CUDA graph was launched."
    return result
