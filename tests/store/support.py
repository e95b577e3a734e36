"""Small artifacts and lines of heads."""

from blake3 import blake3

from p2pd.core.descriptor import Chunk, Descriptor
from p2pd.core.records import Head
from p2pd.rounds.rules import Rules
from p2pd.rounds.weighing import Context, weigh
from tests.simulation import records

ME, OTHER = records.credential(0), records.credential(1)
RULES = Rules.first(records.found("store")[0])
FIRST = records.sign(ME, Head.first(records.found("store")[1]))


def described(*chunks):
    return Descriptor(
        kind="base",
        format="raw",
        precision="full",
        length=sum(map(len, chunks)),
        chunks=tuple(Chunk(hash=blake3(chunk).hexdigest(), length=len(chunk)) for chunk in chunks),
    )


def put(store, *chunks):
    with store.artifacts.draft() as draft:
        draft.write_bytes(b"".join(chunks))
        store.artifacts.add(draft, described(*chunks))
    return described(*chunks)


def branch(parent, author, length):
    line = []
    for _ in range(length):
        cut = records.candidate(author, parent.head, sequence=parent.head.round)
        parent = records.child(author, parent.head, weigh(Context([parent]), [cut.candidate], RULES), [cut])
        line.append(parent)
    return line
