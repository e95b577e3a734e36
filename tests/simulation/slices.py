"""Symbolic slices and stripes, of their true lengths: an id is the hash of what it was made from."""

from functools import cache

from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal
from p2pd.core.stripes import Slicing
from p2pd.tensors.stripes import stripe_layouts
from tests.simulation import records


@cache
def _lengths(specs, codec, count):
    layouts = stripe_layouts(specs, codec, count)
    return [(layout.slice.plan.length, layout.reduced.plan.length) for layout in layouts]


def lengths(world, count):
    """For each stripe: of a slice, and of the reduced values."""
    return _lengths(world.genesis.exchanged, world.manifest.settings.merge.codec, count)


def share_of_a_delta(world, ref):
    """Only slices and stripes have true lengths. Any other artifact counts as a whole delta."""
    return 1 if ref.length == records.SYMBOLIC_BYTES else ref.length / lengths(world, 1)[0][0]


def _reduced(world, terms, count, stripes, flaw=None):
    merged = records.artifact([(term.candidates, term.weight, term.scale) for term in terms], flaw).id
    sizes = lengths(world, count)
    return [records.artifact(merged, count, stripe, length=sizes[stripe][1]) for stripe in stripes]


def are_right(world, recipe):
    if not (count := len(recipe.stripes)):
        return True
    found = [stripe.artifact for stripe in recipe.stripes]
    return found == _reduced(world, recipe.contributions, count, range(count))


def forged(slicing):
    """As an author would sign it that has other slices for some reducers."""
    return slicing.replace(slices=tuple(records.artifact("forged", id_).id for id_ in slicing.slices))


class Slicer:
    """Stands in for the store's."""

    def __init__(self, host):
        self._host = host
        self._world = host.world

    def slice_ref(self, slicing, stripe):
        return ArtifactRef(id=slicing.slices[stripe], length=lengths(self._world, slicing.count)[stripe][0])

    def parent_needed(self, _plan, stripe):
        return stripe == 0

    def cut(self, candidate, count, hold):
        host = self._host
        if not host.artifacts.has(candidate.delta.id):
            raise FileNotFoundError(candidate.delta.id)
        host.runtime.takes(host.merge_s / 10)
        ids = tuple(records.artifact(candidate.id, count, stripe).id for stripe in range(count))
        slicing = Slicing(
            run=candidate.run,
            author=candidate.author,
            candidate=candidate.id,
            slices=ids,
            squares=(1.0,) * count,
        )
        refs = [self.slice_ref(slicing, stripe) for stripe in range(count)]
        hold.add(*refs)
        host.artifacts.add(*refs)
        return slicing

    def screen(self, slicing, stripe, _norm):
        """A poisoned candidate has its NaN in one slice only."""
        if slicing.candidate in self._world.poisoned and stripe == int(slicing.candidate, 16) % slicing.count:
            raise Refusal("not_finite", "It holds a NaN.")

    def reduce(self, plan, stripe, slicings, hold):
        host, flaw = self._host, None
        host.runtime.takes(host.merge_s)
        for candidate_id, slicing in slicings.items():
            if not host.artifacts.has(slicing.slices[stripe]):
                raise FileNotFoundError(slicing.slices[stripe])
            if slicing.slices[stripe] != records.artifact(candidate_id, plan.count, stripe).id:
                flaw = "other slices"
        (ref,) = _reduced(
            self._world, plan.terms, plan.count, [stripe], host.index if host.reduces_wrongly else flaw
        )
        hold.add(ref)
        host.artifacts.add(ref)
        return ref
