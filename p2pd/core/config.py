"""The settings of `node.toml` and `run.toml`, and what each may be. `config_reader.py` reads them."""

import contextlib
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StringConstraints,
    Tag,
    model_validator,
)

from p2pd.core.canonical import Name, Record, added
from p2pd.core.learning import ModelSettings
from p2pd.core.manifest import Manifest, RunSettings, Version
from p2pd.core.network import Address, NetworkSettings
from p2pd.core.run_defaults import with_defaults
from p2pd.core.units import Bytes, Seconds

METRICS_PORT = 9471
TRACKERS = ("tensorboard", "wandb", "mlflow")
TENSORBOARD_FOLDER = "tensorboard"
DEVICE = re.compile(r"cpu|cuda(:[0-9]{1,4})?")
_CHAT_ROLES = ("system", "tools", "documents", "arguments")
_FIELD_ROLES: tuple[tuple[set[str], set[str]], ...] = (
    ({"text"}, set()),
    ({"prompt", "completion"}, {"label", *_CHAT_ROLES}),
    ({"messages"}, {"label", *_CHAT_ROLES}),
    ({"instruction", "output"}, {"input", "history", "label", *_CHAT_ROLES}),
    ({"chosen", "rejected"}, {"prompt", *_CHAT_ROLES}),
    ({"chosen", "rejected", "instruction"}, {"input", "history", *_CHAT_ROLES}),
    ({"label"}, set()),
)


def _device(name: str) -> str:
    if not DEVICE.fullmatch(name):
        raise ValueError(f"`{name}` is no device; write cpu, or cuda:0, cuda:1 and so on")
    return name


def _metrics_address(value: Any) -> Any:
    """`true` or a port means loopback. Any other interface must be spelt out."""
    if value is None or value is False:
        return None
    text = str(METRICS_PORT if value is True else value).removeprefix(":")
    if text.isdecimal():
        text = f"127.0.0.1:{text}"
    elif not re.search(r"(:|/tcp/)[0-9]+$", text):
        text += f":{METRICS_PORT}"
    return Address.parse(text).host_port


def _tensorboard_folder(value: Any) -> Any:
    """`true` means a folder in the home. In quotes it would else be taken for a folder's name."""
    return {"true": TENSORBOARD_FOLDER, "false": None}.get(str(value).strip().lower(), value)


def _fields(fields: dict[str, str]) -> dict[str, str]:
    if fields and not any(needed <= fields.keys() <= needed | more for needed, more in _FIELD_ROLES):
        raise ValueError(
            "the roles are `text`; or `prompt` and `completion`; or `messages`;"
            " or `instruction` and `output`, perhaps with `input` and `system`;"
            " or `chosen` and `rejected`, perhaps with `prompt`. docs/data.md has the rest"
        )
    return fields


def _encoding(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(f"`{name}` is no encoding; write one such as cp1252 or shift_jis") from None
    return name


def _fraction(value: Any) -> Any:
    """Also as in "5%"."""
    if isinstance(value, str):
        text = value.strip()
        with contextlib.suppress(ValueError):
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if value is not None and (type(value) not in (int, float) or not 0 < value < 1):
        raise ValueError('write a share between 0 and 1, such as 0.05 or "5%"')
    return value


def _as_tables(value: Any) -> Any:
    """Also a list of paths, or one `[data]` table."""
    tables = (value,) if isinstance(value, dict) else value
    if isinstance(tables, tuple):
        return tuple({"path": each} if isinstance(each, str) else each for each in tables)
    return value


def _as_name(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _command(value: Any) -> Any:
    return tuple(shlex.split(value)) if isinstance(value, str) else value


Device = Annotated[str, AfterValidator(_device)]
Source = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
FieldNames = Annotated[dict[str, Name], AfterValidator(_fields)]
EncodingName = Annotated[str, AfterValidator(_encoding)]
Fraction = Annotated[float | None, BeforeValidator(_fraction)]


class DataSettings(Record):
    """How a node reads its `data` and `eval_data`."""

    data_fields: FieldNames | None = None
    data_encoding: EncodingName | None = None
    skip_bad_records: bool = False
    eval_split: Fraction = added()


class DatasetSettings(Record):
    """One of several `[[data]]` tables."""

    path: Source
    share: Annotated[float, Field(gt=0)] | None = added()  # of the work, against the other tables
    fields: FieldNames | None = added()
    encoding: EncodingName | None = added()
    eval_split: Fraction = added()

    def reading(self, node: DataSettings) -> DataSettings:
        """What it leaves out is the node's."""
        return DataSettings(
            data_fields=node.data_fields if self.fields is None else self.fields,
            data_encoding=self.encoding or node.data_encoding,
            skip_bad_records=node.skip_bad_records,
            eval_split=self.eval_split or node.eval_split,
        )


# With the tags, a fault in a table is not reported as that the table is no string.
Datasets = Annotated[
    Annotated[Source, Tag("[path]")]
    | Annotated[tuple[DatasetSettings, ...], Field(max_length=64), Tag("[tables]")],
    Discriminator(lambda value: "[tables]" if isinstance(value, tuple) else "[path]"),
    BeforeValidator(_as_tables),
]


class NodeSettings(NetworkSettings, DataSettings):
    """`node.toml`: what is one node's own business. Paths are absolute once loaded."""

    version: Literal[1] = 1
    name: Name | None = None
    # The owner's node reads these three, once, to make the genesis. Peers never see them.
    model_source: Source | None = None
    checkpoint: Source | None = None
    chat_template: Source | None = None
    data: Datasets | None = None
    eval_data: Source | None = None
    script: Annotated[tuple[Source, ...], BeforeValidator(_command)] = ()  # runs in place of the built-in one
    devices: tuple[Device, ...] = ()  # empty: every GPU, else the CPU
    batch_size: Annotated[int, Field(ge=1)] | None = None
    gradient_accumulation: Annotated[int, Field(ge=1, le=1 << 20)] | None = added()
    # What a node leaves out of these four is chosen for its devices.
    gradient_checkpointing: bool | None = added()
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = added()
    shard: bool | None = added()
    memory_limit: Bytes | None = added()  # on each device
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    step_timeout: Seconds = 1800.0
    disk_budget: Bytes | None = None
    metrics: Annotated[str | None, BeforeValidator(_metrics_address)] = None
    follow: bool | None = added()  # go on to the runs that the owner queues
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    telemetry: bool = True
    tensorboard: Annotated[Source | None, BeforeValidator(_tensorboard_folder)] = added()
    wandb: Source | None = added()  # a project, or "entity/project"
    mlflow: Source | None = added()  # a tracking URI

    @model_validator(mode="after")
    def _one_learner(self) -> Self:
        if self.script and self.data:
            raise ValueError("a node has one learner, so give it `data` or `script`, not both")
        return self

    @model_validator(mode="after")
    def _datasets_agree(self) -> Self:
        if len({each.share is None for each in self.datasets}) > 1:
            raise ValueError("give every dataset a `share`, or none")
        if len({(each.path, str(each.fields)) for each in self.datasets}) < len(self.datasets):
            raise ValueError("`data` names one dataset twice; give it a greater `share` instead")
        if self.eval_data and (self.eval_split or any(each.eval_split for each in self.datasets)):
            raise ValueError("a node has one held-out set, so give it `eval_data` or `eval_split`, not both")
        return self

    @property
    def datasets(self) -> tuple[DatasetSettings, ...]:
        """`data`, however it is written."""
        return (DatasetSettings(path=self.data),) if isinstance(self.data, str) else self.data or ()


class ModelTable(ModelSettings):
    """`[model]` in run.toml, with the paths that only the owner sees."""

    source: Source
    checkpoint: Source | None = None
    chat_template: Source | None = None


class StartTable(Record):
    """`[start]` in a queued run's file: the earlier head that is its round 0."""

    run: Annotated[Name, BeforeValidator(_as_name)] = "previous"
    head: Annotated[Name, BeforeValidator(_as_name)] = "tip"


class RunFile(RunSettings):
    """`run.toml`: the shared settings, the protocol, and where the owner finds the model."""

    protocol: Version = 2
    model: ModelTable | None = None
    start: StartTable | None = added()

    @model_validator(mode="after")
    def _fits_its_protocol(self) -> Self:
        if self.protocol == 1 and (beyond := self.beyond_protocol_1()):
            raise ValueError(
                f"`protocol = 1` cannot express `{'` or `'.join(beyond)}`; leave that out,"
                " or leave out `protocol` and upgrade every node"
            )
        return self

    def shared(self) -> RunSettings:
        """What the manifest holds."""
        model = ModelSettings(quantization=self.model.quantization) if self.model else None
        shared: dict[str, Any] = {name: getattr(self, name) for name in RunSettings.model_fields}
        shared["model"] = model
        return with_defaults(RunSettings(**shared), self.protocol)

    def manifest(self, owner: str) -> Manifest:
        return Manifest(version=self.protocol, owner=owner, settings=self.shared())
