"""What a disk may hold after a power cut. It promises what POSIX does, and nothing more.

Syncing a file keeps its bytes, but not its name. Syncing a folder keeps its names, but not what they name.
"""

import random
import stat
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

BLOCK = 4096
ROOT = 0


class Entry(NamedTuple):
    """What a name in a folder leads to. A number is never given to a second file."""

    number: int
    mode: int


@dataclass(frozen=True)
class Moment:
    """The instant before a sync. The content of a file is its blocks, and of a folder its entries by name."""

    at: float
    path: str | None  # of what is being synced
    number: int | None
    cached: dict  # the content of each number, as running processes see it
    promised: object


class OnlySynced:
    """Forgets all that it may."""

    def names(self, synced, cached, chance):
        return synced

    def blocks(self, synced, cached, chance):
        return synced


class NamesFirst(OnlySynced):
    """Has carried out every rename and removal, but holds no unsynced bytes."""

    def names(self, synced, cached, chance):
        return cached


class Torn:
    """Keeps each unsynced name, size and block by chance, and only a part of each file's last write."""

    def names(self, synced, cached, chance):
        kept = {name: chance.choice((synced, cached)).get(name) for name in sorted(synced | cached)}
        return {name: entry for name, entry in kept.items() if entry}

    def blocks(self, synced, cached, chance):
        if synced == cached:
            return synced
        pairs = list(zip_longest(synced, cached, fillvalue=b""))
        changed = [index for index, (old, new) in enumerate(pairs) if old != new]
        share = chance.choice((0.5, 1))  # with holes, or in order
        kept = [new if chance.random() < share else old for old, new in pairs]
        old, new = pairs[changed[-1]]
        tear = chance.randrange(len(new) + 1)
        kept[changed[-1]] = new[:tear] + old[tear:]
        # The size may reach the disk without the bytes, which then read as zeros.
        size = chance.randint(*sorted(sum(map(len, blocks)) for blocks in (synced, cached)))
        size = chance.choice((size, sum(map(len, cached))))
        starts = range(0, size, BLOCK)
        return tuple(kept[start // BLOCK].ljust(BLOCK, b"\0")[: size - start] for start in starts)


DISKS = {"only_synced": OnlySynced(), "names_first": NamesFirst(), "torn": Torn()}


@dataclass(frozen=True)
class PowerCut:
    when: str
    moment: Moment
    synced: dict  # the durable content of each number

    def image(self, disk, seed=0):
        """Each (path, mode, blocks) that is left, with a folder before what is in it."""
        return tuple(self._left_in(ROOT, "", disk, random.Random(f"{self.when} {seed}")))

    def _left_in(self, folder, prefix, disk, chance):
        names = disk.names(*self._versions(folder, {}), chance)
        for name, (number, mode) in sorted(names.items()):
            if stat.S_ISDIR(mode):
                yield prefix + name, mode, None
                yield from self._left_in(number, f"{prefix}{name}/", disk, chance)
            else:
                yield prefix + name, mode, disk.blocks(*self._versions(number, ()), chance)

    def _versions(self, number, empty):
        synced = self.synced.get(number, empty)
        return synced, self.moment.cached.get(number, synced)


def power_cuts(moments):
    """One before and one after every sync, in order."""
    synced = {}
    for index, moment in enumerate(moments):
        if moment.number is None:
            yield PowerCut(f"at moment {index}", moment, synced)
            continue
        yield PowerCut(f"before sync {index}, of {moment.path}", moment, synced)
        synced = synced | {moment.number: moment.cached[moment.number]}
        yield PowerCut(f"after sync {index}, of {moment.path}", moment, synced)


def write_image(image, root):
    root.mkdir()
    for path, mode, blocks in image:
        if stat.S_ISDIR(mode):
            (root / path).mkdir()
        else:
            (root / path).write_bytes(b"".join(blocks))
            (root / path).chmod(stat.S_IMODE(mode))
