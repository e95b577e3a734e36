"""`p2pd chat`: trying a head, on a terminal or in a pipe."""

import io
import json as json_module
import os
import re
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from p2pd.cli.common import HomeOption, RunOption, warn
from p2pd.cli.progress import Bar, progress_bars
from p2pd.core.config import DEVICE
from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.home import Home
from p2pd.core.startup import importing
from p2pd.core.text import UNDECODED, as_text, printable
from p2pd.store.store import HeadFiles, Store

if TYPE_CHECKING:
    from p2pd.learner.chat import Answer, ChatModel

MAX_INPUT_BYTES = 1 << 20


def chat(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="Default: what is piped in, or else what you type."),
    ] = None,
    head: Annotated[
        str, typer.Option(metavar="ROUND|ID|best", help="Which head; `best` has the lowest held-out loss.")
    ] = "tip",
    run: RunOption = None,
    base: Annotated[bool, typer.Option("--base", help="Give the base's answer too.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    each_line: Annotated[
        bool, typer.Option("--each-line", help="Each piped line is a prompt of its own.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest answer.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, max=100, metavar="T", help="At 0 it is greedy.")] = 0.0,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="As in cuda:0. It takes a GPU only if you name one.")
    ] = "cpu",
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="Default: fp32 on the CPU if that fits, else 16 bits."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each prompt.")] = False,
    home: HomeOption = None,
) -> None:
    """Ask a head, through the run's own chat template. The daemon may be up or down."""
    if raw and system is not None:
        raise UsageError("bad_options", "--raw has no place for a system message.", "Leave one of them out.")
    if not DEVICE.fullmatch(device):
        raise UsageError(
            "bad_devices", f"`{device}` is no device.", "Write cpu, or cuda:0, cuda:1 and so on."
        )
    if not (temperature == 0 or temperature >= 1e-4):
        raise UsageError(
            "bad_options", f"--temperature cannot be {temperature}.", "Give 0, or 0.0001 or more."
        )
    is_live = prompt is None and sys.stdin.isatty()
    with Store(Home.locate(home).at_run(run)) as store:
        store.find_head(head)  # fail before waiting for a pipe
        prompts = [] if is_live else _given(prompt, each_line)
        model, files = _load(store, head, device, precision, base)
        manifest = store.ledger.run.manifest
    label = f"round {files.signed.head.round}"
    talk = _Talk(model, [label, "base"] if base else [label], system, raw, max_tokens, temperature, json)
    if is_live:
        of_run = f" of run {manifest.number}" if run or manifest.sequel else ""
        print(
            f"This is {label}{of_run}, on {device}. /new forgets the conversation, and Ctrl-D leaves.",
            file=sys.stderr,
        )
        talk.converse()
    for each in prompts:
        talk.forget()
        talk.ask(each)


def _given(prompt: str | None, each_line: bool) -> list[str]:
    if prompt is None:
        data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
        if len(data) > MAX_INPUT_BYTES:
            raise UsageError("too_long", "More than 1 MiB is piped in.", "Ask something shorter.")
        prompt = as_text(io.BytesIO(data)).read().removesuffix("\n")
    _require_text(prompt)
    prompts = [each for each in (prompt.split("\n") if each_line else [prompt]) if each.strip()]
    if not prompts:
        raise UsageError("no_prompt", "The prompt is empty.", "Give one as an argument, or pipe one in.")
    return prompts


def _require_text(prompt: str) -> None:
    if re.search(f"[\udc80-\udcff{UNDECODED}]", prompt):
        raise UsageError("bad_prompt", "The prompt is not UTF-8.", "Convert it, as `iconv -t UTF-8` does.")


def _load(
    store: Store, head: str, device: str, precision: str | None, base: bool
) -> tuple["ChatModel", HeadFiles]:
    from p2pd.core.training_packages import require_training_packages
    from p2pd.learner.libraries import tame_libraries

    require_training_packages()
    manifest, genesis = store.ledger.run
    if not {"config.json", "tokenizer.json"} <= {file.name for file in genesis.base.files}:
        raise UsageError(
            "no_base",
            "This run was founded by an attached script, so its nodes hold no architecture or tokenizer.",
            "`p2pd export` writes the weights, for your own model to load.",
        )
    if device == "cpu":  # some libraries would else start CUDA, which alone takes memory on each card
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    tame_libraries()
    with progress_bars() as show:
        show({"loading": Bar(None, "the model")})
        files = store.head_files(head)
        with importing():
            from p2pd.learner.chat import ChatModel, leaves_its_base

        first = _first_weights(store) if base and not leaves_its_base(files) else None
        return ChatModel(files, manifest.settings.train, device, precision, first), files


def _first_weights(store: Store) -> Path:
    """By the genesis, since a node that joined late may have no record of round 0."""
    weights_id = store.ledger.run.genesis.weights.id
    if not (store.artifacts.has(weights_id) and store.artifacts.intact(weights_id)):
        remedy = "Leave out --base, or ask a node that was there from the start."
        raise P2pdError("not_held", "This node does not hold the weights of round 0.", remedy)
    return store.artifacts.path(weights_id)


@dataclass
class _Talk:
    """Owns a conversation with each speaker: the head, and perhaps the base. Neither sees the other's."""

    _model: "ChatModel"
    _speakers: list[str]
    _system: str | None
    _raw: bool
    _max_tokens: int
    _temperature: float
    _json: bool
    _turns: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def forget(self) -> None:
        _require_text(self._system or "")
        first = [] if self._system is None else [{"role": "system", "content": self._system}]
        self._turns = {speaker: list(first) for speaker in self._speakers}

    def converse(self) -> None:
        self.forget()
        for line in _typed_lines():
            if line.strip() == "/new":
                self.forget()
                continue
            # Ctrl-C then ends the answer, and not the conversation.
            usual = signal.signal(signal.SIGINT, lambda *_: self._model.interrupted.set())
            try:
                _require_text(line)
                self.ask(line)
            except UsageError as error:
                warn(str(error))
            finally:
                signal.signal(signal.SIGINT, usual)

    def ask(self, prompt: str) -> None:
        question = {"role": "user", "content": prompt}
        answers = {speaker: self._answer(speaker, prompt, question) for speaker in self._speakers}
        for speaker, answer in answers.items():
            self._turns[speaker] += [question, {"role": "assistant", "content": answer.text}]
        if self._json:
            named = dict(zip(("answer", "base"), answers.values(), strict=False))
            fields = {name: answer._asdict() for name, answer in named.items()}
            print(json_module.dumps({"prompt": prompt, **fields}), flush=True)

    def _answer(self, speaker: str, prompt: str, question: dict[str, Any]) -> "Answer":
        if len(self._speakers) > 1 and not self._json:
            print(f"[{speaker}]", flush=True)
        answer = self._model.answer(
            prompt if self._raw else [*self._turns[speaker], question],
            (lambda _: None) if self._json else _show,
            max_tokens=self._max_tokens,
            temperature=self._temperature,
            as_base=speaker == "base",
        )
        if not self._json:
            print(flush=True)
            if answer.ending == "length":
                warn(f"The answer was cut off after {answer.tokens} tokens. See --max-tokens.")
        return answer


def _show(text: str) -> None:
    """Peers trained this model, so on a terminal its words must stay text."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text)
    print(text, end="", flush=True)


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 - it gives `input` editing and a history

    while True:
        try:
            if (line := input("> ")).strip():
                yield line
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
