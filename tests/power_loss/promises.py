"""What users were promised, checked on what a power cut leaves of a home."""

import shutil
import sqlite3
from contextlib import closing

from blake3 import blake3

from p2pd.cli.store.verify import audit
from p2pd.core.errors import P2pdError
from p2pd.core.home import Home
from p2pd.core.text import short
from p2pd.store.replay import replay_line
from p2pd.store.store import Store
from tests.power_loss.disk import power_cuts, write_image
from tests.power_loss.recorded_run import HOME

_audits = {}  # the problems found, by a hash of all that the audit could read


def distinct_images(recording, disk):
    """Each with the last power cut that leaves it, since by then the most had been promised."""
    return {cut.image(disk): cut for cut in power_cuts(recording.moments)}


def broken_promises(recording, disk, folder):
    """Lazy, so that a caller who stops at the first finds its image in `folder`."""
    root = folder / "image"
    for image, cut in distinct_images(recording, disk).items():
        write_image(image, root)
        for problem in _problems(Home(root / HOME), cut.moment.promised, recording.adopted):
            yield f"{problem} The power failed {cut.when}."
        shutil.rmtree(root)


def _problems(home, promised, adopted):
    if not home.identity_file.exists():
        if promised.has_home:
            yield "The home is gone."
        return
    try:
        home.settings()
        home.node_key()
        if home.identity().founder:
            home.owner_key()
        with Store(home) as store:
            yield from _losses(store, promised, adopted)
            yield from _audit(store, home)  # a user may verify before the daemon starts
            store.artifacts.recover()
            yield from _losses(store, promised, adopted)
            yield from _audit(store, home)
    except (P2pdError, sqlite3.DatabaseError) as error:
        yield f"The home does not open: {error}"


def _audit(store, home):
    """This is most of a check's cost, and most images differ only in drafts and uncommitted writes."""
    with closing(sqlite3.connect(home.ledger_file)) as ledger:
        digest = blake3(ledger.serialize())
    for path in sorted((home.store_folder / "artifacts").iterdir()):
        digest.update(path.name.encode() + blake3(path.read_bytes()).digest())
    key = digest.digest()
    if key not in _audits:
        _audits[key] = audit(store, home.identity()).problems
    return _audits[key]


def _losses(store, promised, adopted):
    cut_work, _merged = store.ledger.own_work()
    if cut_work < promised.cut_work:
        yield f"Work is lost: {promised.cut_work} was cut, and {cut_work} is counted."
    if not promised.adoptions:
        return
    last_or_later = [line["head"] for line in adopted[promised.adoptions - 1 :]]
    tip = store.ledger.tip()
    # A daemon may be stopped between committing a head and logging it, so a child counts too.
    if tip is None or {short(tip.signed.head.id), short(tip.signed.head.parent)}.isdisjoint(last_or_later):
        yield f"Adopted head {last_or_later[0]} is lost."
        return
    if not replay_line(store.ledger, tip.signed, store.artifacts.intact):  # the audit replays it
        yield f"The tip's artifact {short(tip.signed.head.weights.id)} is lost."
