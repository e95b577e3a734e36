"""A trainer's word that a head need not wait for it, though `min_peers` counts it."""

from typing import Literal

from p2pd.core.canonical import Count, Record
from p2pd.core.keys import PeerId, Signature
from p2pd.core.manifest import Manifest
from p2pd.core.membership import Credential
from p2pd.core.run_record import RunRecord, check_author

PRESENT_ROUNDS = 2  # for how long after its round a presence in mid-step counts


class Presence(RunRecord):
    """Its author is done; or, without `done_at`, in the middle of a step that outlasts the round."""

    domain = "presence"
    since_2 = ()

    version: Literal[2] = 2
    author: PeerId
    epoch: Count
    round: Count  # of its author's tip
    done_at: Count | None = None  # where its last candidate ends

    def is_current(self, epoch: int, round_: int) -> bool:
        return self.done_at is not None or (
            self.epoch == epoch and abs(round_ - self.round) <= PRESENT_ROUNDS
        )


class SignedPresence(Record):
    presence: Presence
    credential: Credential
    signature: Signature

    def verify(self, manifest: Manifest) -> None:
        check_author(self.presence, self.presence.author, self.credential, self.signature, manifest)
