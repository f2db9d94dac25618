"""What a release saved opens whole, by each route, and goes on as it would have."""

import pytest

from tests import released

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {
        release: released.unpacked(tmp_path_factory.mktemp("released"), release)
        for release in released.RELEASES
    }


@pytest.mark.sweep(14)
@pytest.mark.parametrize(("release", "name"), released.cases(*released.RELEASES))
def test_it_resumes(release, name, files, mirrored):
    run, folder = released.RELEASES[release][name], files[release] / name
    for route in released.routes_of(name, run):
        model = released.loaded(folder, route, run, mirrored if run.replicas == 2 else None)
        if release == "0.2":
            if run.change is released.assign and route != "keras":
                run.change(model.optimizer)  # Of that release's files, only the config has these.
            released.assert_has_positional_state(model, folder)
            released.assert_goes_on(model, run, folder)
        else:
            released.assert_is_whole(model, folder / route)
            released.assert_goes_on(model, run, folder / route)
