"""What a learner and its daemon say to each other over the control socket.

A learner asks `Describe` until the run has a genesis (on the owner's node it may send `Found` to make
one), then `Attach`. From then on the connection is a session: the daemon sends `Orders` whenever they
change, the learner sends reports, and neither waits for an answer.
"""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from p2pd.core.budget import Budget
from p2pd.core.canonical import Count, Id, Record, added
from p2pd.core.extras import DatasetSize, Elapsed
from p2pd.core.genesis import Adapter, BaseFileName, Genesis, TensorSpec
from p2pd.core.manifest import Manifest, RunSettings
from p2pd.core.queued_runs import ModelSources
from p2pd.core.records import AttachId, Claim, Coverage, Start, Work
from p2pd.core.telemetry import Telemetry

# A file that the learner wrote directly in the hand-over folder. The daemon removes it.
HandoverName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")]

Sentence = Annotated[str, StringConstraints(max_length=1000)]

MAX_DATA_WARNINGS = 16


class Describe(Record):
    op: Literal["describe"] = "describe"


class Description(Record):
    peer_id: str
    settings: RunSettings  # as nearly as release 0.1.0 can read them
    handover_folder: str
    may_found: bool  # there is no genesis, and this node founded the run and holds the owner's key
    genesis: Genesis | None = None  # set once the node also holds the base and a tip
    base_folder: str | None = None  # the base's files under their own names
    manifest: Manifest | None = None  # release 0.1.0 does not say
    sources: ModelSources | None = added()  # with `may_found` in a queued run, in place of node.toml's

    @property
    def protocol(self) -> int:
        return self.manifest.version if self.manifest else 1

    @property
    def run_settings(self) -> RunSettings:
        return self.manifest.settings if self.manifest else self.settings


class Found(Record):
    """Make the genesis. Answered with a `Description`."""

    op: Literal["found"] = "found"
    tensors: tuple[TensorSpec, ...]
    weights: HandoverName  # safetensors: the exchanged tensors, in any float dtype
    base_id: str | None = None
    base_fingerprint: Id
    base_length: Count
    base_files: dict[BaseFileName, HandoverName] = Field(default_factory=dict)
    adapter: Adapter | None = None


class Attach(Record):
    """Become the node's learner. Answered with the first `Orders`."""

    op: Literal["attach"] = "attach"
    attach_id: AttachId
    schema_hash: Id
    layout_hash: Id
    base_fingerprint: Id
    protocol: Count | None = added()  # the run's, if it is above 1 and the learner knows what that asks of it


class Orders(Record):
    """The whole of what the daemon wants now. Only the latest matters. A cut comes before an adopt."""

    cuts: Count  # cut when this has grown and there is work; an adopt cancels a cut that had none
    tip: Start  # adopt when this changes; in a new epoch load it exactly, and reset the optimizer
    weights_file: str  # float32 safetensors; if it is gone, newer orders are on their way
    paused: bool  # wait inside `step` for the next orders
    finished: bool  # load the tip exactly, and stop
    count: Count | None = None
    claims: dict[str, Claim] = Field(default_factory=dict)  # by author
    committed: Count | None = None  # cuts with a lower `sequence` are dealt with; release 0.1.0 does not say
    budget: Budget | None = None  # release 0.1.0 has only `count`
    progress: float | None = None  # the share of it that the tip has spent
    learning_rate: float | None = added()  # for the steps from this tip, if the owner has changed it


class Cut(Record):
    op: Literal["cut"] = "cut"
    file: HandoverName  # float32 safetensors: deltas of trainable tensors, values of buffers
    sequence: Count
    start: Start
    work: Work
    loss: float | None = None
    coverage: Coverage | None = None
    # The `cuts` of the latest orders. A daemon that gives no `committed` refuses this field.
    order: Count | None = added()
    # Only in runs of protocol 2, whose daemons know them.
    overhead_s: Elapsed | None = added()  # spent in cutting and adopting since the last cut
    data: DatasetSize | None = added()


NOTE_SUFFIX = ".note"
SPARE_CUT = "spare-cut"  # a published cut's file, which is faster to overwrite than a new one is to fill


class CutNote(Record):
    """Left beside a cut's whole file, under its name and `NOTE_SUFFIX`. Any daemon can then publish it."""

    attach_id: AttachId
    cut: Cut


class Progress(Record):
    """A sign of life from `step`, about once a second and before each cut. Totals are since attaching."""

    op: Literal["progress"] = "progress"
    steps: Count
    work: Count
    loss: float | None = None
    elapsed_s: Elapsed = 0.0
    waited_s: Elapsed = 0.0  # of that, inside `step`: cutting, adopting, paused
    learning_rate: float | None = added()  # a daemon that gives no `committed` refuses this field


class Reset(Record):
    """The learner went non-finite, dropped the work in hand and reloaded the tip."""

    op: Literal["reset"] = "reset"
    work: Count


class Farewell(Record):
    """The learner has taken its last step. Only in runs of protocol 2."""

    op: Literal["done"] = "done"


class Evaluated(Record):
    op: Literal["evaluated"] = "evaluated"
    head: Id
    loss: float
    sample: Id | None = None  # names the held-out data; losses on another sample are forgotten
    wins: Annotated[float, Field(ge=0, le=1)] | None = added()  # the chosen answers', among held-out pairs


class Reading(Record):
    """What the learner has met in its data. Sent when it changes."""

    op: Literal["reading"] = "reading"
    passes: Count = 0
    shared_with: Count = 0  # how many other nodes hold the dataset
    skipped: Count = 0
    truncated: Count = 0
    empty: Count = 0
    warnings: Annotated[tuple[str, ...], Field(max_length=MAX_DATA_WARNINGS)] | None = added()


class DeviceUse(Record):
    """One rank's device. The last four are the built-in learner's plan for it."""

    device: Sentence  # as `devices` in node.toml names it
    name: Sentence
    memory_bytes: Count | None = None
    peak_bytes: Count | None = None  # the most that the learner has held
    rows_per_pass: Count | None = None
    gradient_checkpointing: bool | None = None
    precision: Sentence | None = None
    sharded: bool | None = None


def devices_of(telemetry: Telemetry | None) -> tuple[DeviceUse, ...]:
    """A peer's, as far as it tells."""
    groups = telemetry.devices if telemetry else None
    return tuple(
        DeviceUse(device=id_, name=group.name, memory_bytes=group.memory_bytes)
        for group in groups or ()
        for id_ in group.ids
    )


class Devices(Record):
    """What the learner computes on. Sent at the start and with each cut. Release 0.1.0 refuses it."""

    op: Literal["devices"] = "devices"
    devices: tuple[DeviceUse, ...]
    warnings: Annotated[tuple[Sentence, ...], Field(max_length=MAX_DATA_WARNINGS)] = ()


Report = Annotated[
    Cut | Progress | Reset | Farewell | Evaluated | Reading | Devices, Field(discriminator="op")
]
