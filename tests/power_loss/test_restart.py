"""The power fails on both nodes at once, and real daemons start from what is left."""

import pytest

from tests.power_loss.disk import Torn, power_cuts, write_image
from tests.power_loss.recorded_run import HOME
from tests.swarm.ordeals import until_all_contribute

pytestmark = pytest.mark.slow


def first_shared_head(adopted):
    return next(index for index, line in enumerate(adopted) if line["authors"] == 2)


def rollback(adopted):
    return next(at for at in range(1, len(adopted)) if adopted[at]["round"] < adopted[at - 1]["round"])


def restore(cluster, name, cut):
    write_image(cut.image(Torn()), cluster.folder / name)
    node = cluster.node(f"{name}/{HOME}")
    node.cli("verify")
    return node


@pytest.mark.parametrize("adoption", [first_shared_head, rollback])
def test_the_run_goes_on_after_a_power_cut_in_the_commit_of(adoption, recordings, cluster):
    founders, joiners = (list(power_cuts(recordings[node].moments)) for node in ("founder", "joiner"))
    earlier_adoptions = adoption(recordings["founder"].adopted)
    *_, before_commit, _ = (cut for cut in founders if cut.moment.promised.adoptions == earlier_adoptions)
    *_, meanwhile = (cut for cut in joiners if cut.moment.at < before_commit.moment.at)

    founder = restore(cluster, "a", before_commit).start()
    joiner = restore(cluster, "b", meanwhile)
    joiner.configure(bootstrap=founder.status()["addresses"])  # it has been given another port
    joiner.start()
    founder.learn()
    joiner.learn()

    until_all_contribute([founder, joiner])
    for node in (founder, joiner):
        assert node.events("damaged on disk") == []
