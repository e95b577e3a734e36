"""Real records around symbolic tensors: an artifact's id is the hash of what it was merged from."""

from functools import cache, partial
from types import SimpleNamespace

from blake3 import blake3

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.genesis import Base, Genesis, TensorSpec
from p2pd.core.keys import Key
from p2pd.core.manifest import Manifest, MergeSettings, RoundSettings, RunSettings
from p2pd.core.membership import Credential, Grant
from p2pd.core.presence import SignedPresence
from p2pd.core.recipe import Recipe
from p2pd.core.records import Candidate, SignedCandidate, SignedHead
from p2pd.core.stripes import SignedIntent, SignedReduction, SignedSlicing

UNSIGNED = "0" * 128  # signatures are the host's to check, and the simulated hosts forge none
LAYOUT = "1" * 64
SYMBOLIC_BYTES = 100


def artifact(*recipe, length=SYMBOLIC_BYTES):
    return ArtifactRef(id=blake3(repr(recipe).encode()).hexdigest(), length=length)


@cache
def credential(index):
    peer_id = Key(blake3(f"peer {index}".encode()).digest()).public
    grant = Grant(run=LAYOUT, invite=peer_id)
    return Credential(grant=grant, grant_signature=UNSIGNED, peer_id=peer_id, signature=UNSIGNED)


def found(name, protocol=1, values=8, merge=None, **rounds):
    settings = RunSettings(name=name, rounds=RoundSettings(**rounds), merge=MergeSettings(**merge or {}))
    manifest = Manifest(version=protocol, owner=credential(0).peer_id, settings=settings)
    genesis = Genesis(
        run=manifest.id,
        tensors=(TensorSpec(path="w", kind="float", shape=(values,), role="trainable"),),
        schema_hash=LAYOUT,
        layout_hash=LAYOUT,
        weights=artifact(name),
        base=Base(fingerprint=LAYOUT, length=0),
    )
    return manifest, genesis


def candidate(author, start, *, work=100, norm=1.0, sequence=0, attach=0, length=SYMBOLIC_BYTES, **more):
    if start.version > 1:
        more.setdefault("offset", sequence * work)
    body = Candidate(
        version=start.version,
        run=start.run,
        author=author.peer_id,
        attach_id=f"{attach:016x}",
        sequence=sequence,
        start=start.start,
        work=work,
        norm=norm,
        schema_hash=LAYOUT,
        layout_hash=LAYOUT,
        delta=artifact(author.peer_id, attach, sequence, start.id, length=length),
        **more,
    )
    return SignedCandidate(candidate=body, credential=author, signature=UNSIGNED)


def merge(parent, contributions, branches=()):
    parts = [(part.candidates, part.weight, part.scale) for part in contributions]
    weights = artifact([ref.id for ref in parent.artifacts], parts, [each.head.id for each in branches])
    return weights, artifact("momentum", weights.id)


def wrong_merge(parent, contributions, branches=()):
    """What a machine with a faulty CPU computes."""
    return tuple(artifact("wrong", ref.id) for ref in merge(parent, contributions, branches))


def sign(proposer, head, candidates=(), passed_over=(), branches=(), presences=(), reductions=()):
    return SignedHead(
        head=head,
        candidates=candidates,
        passed_over=passed_over,
        credential=proposer,
        signature=UNSIGNED,
        branches=branches or None,
        presences=presences or None,
        reductions=reductions or None,
    )


def signer(author):
    """Stands in for the daemon's."""
    return SimpleNamespace(
        peer_id=author.peer_id,
        head=partial(sign, author),
        presence=partial(_sign_presence, author),
        intent=partial(_sign_intent, author),
        reduction=partial(_sign_reduction, author),
        slicing=_sign_slicing,
    )


def _sign_intent(author, intent):
    return SignedIntent(intent=intent, credential=author, signature=UNSIGNED)


def _sign_reduction(author, reduction):
    return SignedReduction(reduction=reduction, credential=author, signature=UNSIGNED)


def _sign_slicing(slicing):
    return SignedSlicing(slicing=slicing, signature=UNSIGNED)


def _sign_presence(author, presence):
    return SignedPresence(presence=presence, credential=author, signature=UNSIGNED)


def child(proposer, parent, weighing, candidates, branches=(), presences=(), **said):
    """The head that a sound proposer would make of `weighing`."""
    listed = {id_ for part in weighing.contributions for id_ in part.candidates}
    kept = sorted((each for each in candidates if each.candidate.id in listed), key=lambda c: c.candidate.id)
    recipe = Recipe(parent, weighing.contributions, tuple(kept), branches, presences)
    head = recipe.head(*merge(parent, weighing.contributions, branches), **said)
    return sign(proposer, head, recipe.candidates, (), branches, presences)
