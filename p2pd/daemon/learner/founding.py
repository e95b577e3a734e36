"""Making the genesis from what the owner's learner hands over."""

import os
import shutil
from functools import partial
from pathlib import Path

import structlog
import trio
from pydantic import ValidationError

from p2pd.control.learner_messages import Found
from p2pd.core.canonical import first_problem
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal, UsageError
from p2pd.core.genesis import Base, BaseFile, Genesis
from p2pd.core.home import Home
from p2pd.core.records import Head, SignedGenesis
from p2pd.core.text import short
from p2pd.daemon.driver.loop import Driver
from p2pd.daemon.handover import Handover
from p2pd.daemon.signer import Signer
from p2pd.store.artifacts import Artifacts
from p2pd.store.store import Store
from p2pd.tensors.exchange import describe, screen_base, write_weights
from p2pd.tensors.inventory import layout_hash, schema_hash

log = structlog.get_logger()


class Founder:
    """Owns the making of the genesis. Nothing is pruned before there is one, so it needs no hold."""

    def __init__(self, home: Home, store: Store, driver: Driver, signer: Signer, handover: Handover) -> None:
        self._home = home
        self._identity = home.identity()
        self._store = store
        self._driver = driver
        self._signer = signer
        self._handover = handover
        self._turn = trio.Lock()
        manifest, own = store.ledger.manifest(), store.runs.own()
        self.is_queued_run = manifest is not None and manifest.sequel is not None
        plan = own.plan(manifest.id) if manifest and own.opened == manifest.id else None
        # A run that starts from an earlier head is founded before any learner starts.
        self.sources = plan.sources if plan and plan.start is None else None

    @property
    def may_found(self) -> bool:
        owns_run = self._identity.founder and self._home.owner_key_file.exists()
        if self.is_queued_run and self.sources is None:
            return False
        return owns_run and not self._driver.has_genesis.is_set()

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    async def found(self, request: Found) -> None:
        """A genesis is in the ledger when this returns, and nothing is if it raises."""
        try:
            async with self._turn:
                if not self._driver.has_genesis.is_set():
                    manifest = self._store.ledger.manifest()
                    assert manifest, "the founder made it"
                    signed = await trio.to_thread.run_sync(self._make_genesis, request, manifest.id)
                    first = self._signer.head(Head.first(signed.genesis, manifest.version))
                    await self._driver.begin(partial(self._store.ledger.found, signed, first))
                    log.info("founded", run=short(manifest.id), tensors=len(request.tensors))
        finally:
            for name in (request.weights, *request.base_files.values()):
                (self._handover.folder / name).unlink(missing_ok=True)

    def _make_genesis(self, request: Found, run: str) -> SignedGenesis:
        artifacts, taken, owner = self._store.artifacts, self._handover.taken, self._home.owner_key()
        try:
            files = tuple(
                BaseFile(name=name, artifact=_store_base_file(artifacts, name, taken(file)))
                for name, file in sorted(request.base_files.items())
            )
            base = Base(
                id=request.base_id,
                fingerprint=request.base_fingerprint,
                length=request.base_length,
                files=files,
            )
            unweighted = Genesis(
                run=run,
                tensors=request.tensors,
                schema_hash=schema_hash(request.tensors),
                layout_hash=layout_hash(request.tensors),
                weights=ArtifactRef(id="0" * 64, length=0),
                base=base,
                adapter=request.adapter,
            )
            with artifacts.draft() as draft:
                write_weights(taken(request.weights), draft, unweighted.exchanged)
                descriptor = describe(draft, kind=unweighted.head_kind, schema_hash=unweighted.schema_hash)
                artifacts.add(draft, descriptor)
        except ValidationError as error:
            raise _unfit(f"{first_problem(error)}.") from None
        except Refusal as refusal:
            raise _unfit(refusal.message) from None
        genesis = unweighted.replace(weights=descriptor.ref)
        return SignedGenesis(genesis=genesis, signature=owner.sign(genesis.id))


def _unfit(why: str) -> UsageError:
    return UsageError(
        "bad_genesis", f"This model cannot start a run: {why}", "Correct the model, and try again."
    )


def _store_base_file(artifacts: Artifacts, name: str, path: Path) -> ArtifactRef:
    holds_tensors = name.endswith(".safetensors")
    with artifacts.draft() as draft:
        info = path.stat()
        if info.st_uid == os.geteuid() and info.st_nlink == 1:
            path.replace(draft)
        else:  # somebody else could still change it
            shutil.copyfile(path, draft)
        if holds_tensors:
            screen_base(draft)
        descriptor = describe(draft, kind="base", format="safetensors" if holds_tensors else "raw")
        artifacts.add(draft, descriptor)
    return descriptor.ref
