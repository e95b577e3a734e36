"""Making the genesis from what the owner's learner hands over."""

import os
import shutil
from pathlib import Path

from pydantic import ValidationError

from p2pd.control.learner_messages import Found
from p2pd.core.canonical import first_problem
from p2pd.core.descriptor import ArtifactRef
from p2pd.core.errors import Refusal, UsageError
from p2pd.core.genesis import Base, BaseFile, Genesis
from p2pd.core.records import Head, SignedGenesis
from p2pd.daemon.learner.handover import Handover
from p2pd.daemon.node import Node
from p2pd.store.artifacts import Artifacts
from p2pd.tensors.exchange import describe, screen_base, write_weights
from p2pd.tensors.inventory import layout_hash, schema_hash


def found(node: Node, handover: Handover, request: Found) -> None:
    """Blocks. The genesis is in the ledger when it returns, and nothing is if it raises."""
    artifacts, owner = node.store.artifacts, node.home.owner_key()
    try:
        files = [
            BaseFile(name=name, artifact=_store_base_file(artifacts, name, handover.taken(file)))
            for name, file in sorted(request.base_files.items())
        ]
        unweighted = Genesis(
            run=node.identity.run,
            tensors=request.tensors,
            schema_hash=schema_hash(request.tensors),
            layout_hash=layout_hash(request.tensors),
            weights=ArtifactRef(id="0" * 64, length=0),
            base=Base(
                id=request.base_id,
                fingerprint=request.base_fingerprint,
                length=request.base_length,
                files=tuple(files),
            ),
            adapter=request.adapter,
        )
        with artifacts.draft() as draft:
            write_weights(handover.taken(request.weights), draft, unweighted.exchanged)
            descriptor = describe(draft, kind=unweighted.head_kind, schema_hash=unweighted.schema_hash)
            artifacts.add(draft, descriptor)
    except ValidationError as error:
        raise _unfit(f"{first_problem(error)}.") from None
    except Refusal as refusal:
        raise _unfit(refusal.message) from None
    genesis = unweighted.replace(weights=descriptor.ref)
    signed = SignedGenesis(genesis=genesis, signature=owner.sign(genesis.id))
    node.store.ledger.found(signed, node.sign_head(Head.first(genesis)))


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
