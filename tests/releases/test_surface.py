"""Every command, flag, public name, control message, setting and report field of a release is still here.

Each file in `surfaces/` was written by that release's own code. tests/mixed_releases runs them too.
"""

import json
from pathlib import Path

import pytest

import p2pd
from tests.releases.surface import surface

SURFACES = sorted(Path(__file__).with_name("surfaces").glob("*.json"))


def breaks(then, now):
    for name, old in then.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        yield from (f"{name} lacks {each}" for each in old["takes"] if each not in now[name]["takes"])
        yield from (f"{name} needs {each}" for each in now[name]["needs"] if each not in old["needs"])


def test_this_releases_surface_is_recorded():
    assert p2pd.__version__ in [file.stem for file in SURFACES]


@pytest.mark.parametrize("file", SURFACES, ids=lambda file: file.stem)
def test_nothing_that_a_release_offered_is_gone_or_asks_for_more(file):
    assert list(breaks(json.loads(file.read_text()), surface())) == []


def test_a_loss_and_a_new_demand_are_both_found():
    then = surface()
    now = then | {"p2pd wait": {"takes": ["--home VALUE", "--round VALUE"], "needs": ["--round VALUE"]}}
    del now["p2pd.Swarm.step"]
    assert set(breaks(then, now)) >= {
        "p2pd.Swarm.step is gone",
        "p2pd wait lacks --timeout VALUE",
        "p2pd wait needs --round VALUE",
    }
