"""What two ranks of a release saved opens whole, and goes on as it would have."""

import pytest

import tf_fusedopt.horovod as hvd
from tests import released
from tests.horovod.on_rank import FOLDER, RANK

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.sweep(6)
@pytest.mark.parametrize(("release", "name"), released.cases("0.3", without=released.NOT_ON_RANKS))
def test_it_resumes(release, name):
    files = FOLDER / f"released_{release}_{RANK}"
    if not files.exists():
        released.unpacked(files, release)
    run, folder = released.RELEASES[release][name], files / "ranks" / name
    model = released.loaded(folder, released.OF_ALL, run, wrap=hvd.DistributedOptimizer)
    released.assert_is_whole(model, folder / str(RANK))
    released.assert_goes_on(model, run, folder / str(RANK), RANK)
