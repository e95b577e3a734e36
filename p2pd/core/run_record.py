"""What the signed records of a run have in common."""

from typing import ClassVar, Self

from pydantic import model_validator

from p2pd.core.canonical import Addressed, Id
from p2pd.core.errors import Refusal
from p2pd.core.keys import signed_by
from p2pd.core.manifest import Manifest, Version
from p2pd.core.membership import Credential


class RunRecord(Addressed):
    """A record of one run. `since_2` lists the fields that protocol 1 lacks."""

    since_2: ClassVar[tuple[str, ...]]

    version: Version = 1
    run: Id

    @model_validator(mode="after")
    def _fits_its_version(self) -> Self:
        if self.version == 1:
            for name in self.since_2:
                if getattr(self, name) is not None:
                    raise ValueError(f"protocol 1 cannot express `{name}`")
        return self


def check_signature(what: str, public: str, record_id: str, signature: str) -> None:
    if not signed_by(public, record_id, signature):
        raise Refusal("bad_signature", f"The signature on the {what} is wrong.")


def check_run(what: str, run: str, manifest: Manifest) -> None:
    if run != manifest.id:
        raise Refusal("wrong_run", f"The {what} is from another run.")


def check_record(record: RunRecord, manifest: Manifest) -> None:
    check_run(record.domain, record.run, manifest)
    if record.version != manifest.version:
        raise Refusal(
            "wrong_version",
            f"The {record.domain} has version {record.version}, in a run of protocol {manifest.version}.",
        )


def check_author(
    record: RunRecord, author: str, credential: Credential, signature: str, manifest: Manifest
) -> None:
    check_record(record, manifest)
    credential.check(manifest.membership, manifest.owner)
    if credential.peer_id != author:
        raise Refusal("not_a_member", f"The {record.domain} carries another peer's credential.")
    check_signature(record.domain, author, record.id, signature)
