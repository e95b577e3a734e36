"""Answers from a head, as stock transformers would give them from its export."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from transformers import GenerationConfig

from p2pd.core.errors import P2pdError, UsageError
from p2pd.core.learning import TrainSettings
from p2pd.data.encoding import Encoder
from p2pd.data.examples import Broken, Turn
from p2pd.data.tokenizer import load_tokenizer, stop_ids
from p2pd.learner import host_memory
from p2pd.learner.builtin.hardware import has_bf16
from p2pd.learner.builtin.placement import DTYPES
from p2pd.learner.builtin.process import is_out_of_memory
from p2pd.learner.gpus.choice import working_devices
from p2pd.learner.head_model import head_model
from p2pd.learner.stop_tokens import StopTokens
from p2pd.learner.torch_state import assign
from p2pd.store.store import HeadFiles
from p2pd.tensors.safetensors_file import read_file

# The base's files come from a peer, and other settings can make transformers fetch and run code.
_SAMPLING = ("repetition_penalty", "no_repeat_ngram_size", "top_k", "top_p", "min_p", "suppress_tokens")

Ending = Literal["stop", "length", "interrupted"]


class Answer(NamedTuple):
    text: str
    tokens: int
    ending: Ending


class _Stream:
    """Owns an answer so far. It is `generate`'s stopping criterion, which sees each token as it comes."""

    def __init__(
        self, tokenizer: Any, stops: StopTokens, start: int, show: Callable[[str], None], is_raw: bool = False
    ) -> None:
        self.text, self.tokens, self.has_stopped = "", 0, False
        self._tokenizer, self._stops, self._start, self._show = tokenizer, stops, start, show
        self._shown, self._is_raw = 0, is_raw

    def take(self, ids: list[int]) -> bool:
        """Returns whether the answer is whole."""
        ids = ids[self._start :]
        self.tokens, self.has_stopped = len(ids), ids[-1] in self._stops.ids.values()
        text = self._tokenizer.decode(ids[:-1] if self.has_stopped else ids, skip_special_tokens=True)
        if not self._is_raw:  # the space after a template's "Assistant:" is no part of the answer
            text = text.lstrip()
        for phrase in self._stops.phrases:
            text, found, _ = text.partition(phrase)
            self.has_stopped |= bool(found)
        self.text = text
        # What may turn out to be half a character, or the start of a stop phrase, has to wait.
        self._show_up_to(len(text.rstrip("\ufffd")) - max(map(len, self._stops.phrases), default=0))
        return self.has_stopped

    def end(self) -> None:
        self._show_up_to(len(self.text))

    def _show_up_to(self, end: int) -> None:
        if end > self._shown:
            self._show(self.text[self._shown : end])
            self._shown = end


class ChatModel:
    """Owns one head's model. `first_weights` are those of round 0, for answering as the base."""

    def __init__(
        self,
        files: HeadFiles,
        settings: TrainSettings,
        device: str,
        precision: str | None,
        first_weights: Path | None,
    ) -> None:
        self.interrupted = threading.Event()
        # Mapped now, since a running daemon may prune either file during a conversation.
        self._swapped = (read_file(first_weights), read_file(files.weights)) if first_weights else None
        self._device = _working_device(device)
        self._dtype = DTYPES[precision] if precision else _fitting_dtype(files, self._device)
        self._tokenizer = load_tokenizer(files.base)
        self._stops = StopTokens.of(files.base, settings)
        arguments = settings.template_arguments
        self._chats = Encoder(self._tokenizer, 2, stops=stop_ids(files.base), arguments=arguments).chats
        with _minding_memory():
            self._model = head_model(files, str(self._device), self._dtype)

    def prompt_ids(self, asked: list[Turn] | str) -> list[int]:
        """A conversation goes through the run's template, and a text is taken as it is."""
        try:
            text = asked if isinstance(asked, str) else self._chats.prompt(asked)
        except Broken as cause:
            raise UsageError(
                "bad_chat", f"The conversation {cause}.", "Leave out --system, or use --raw."
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=isinstance(asked, str), verbose=False))

    def answer(
        self,
        asked: list[Turn] | str,
        show: Callable[[str], None],
        *,
        max_tokens: int,
        temperature: float,
        as_base: bool = False,
    ) -> Answer:
        ids = self.prompt_ids(asked)
        stream = _Stream(self._tokenizer, self._stops, len(ids), show, isinstance(asked, str))
        config = self._generation(min(max_tokens, self._room(len(ids))), temperature)
        prompt = torch.tensor([ids], device=self._device)

        def is_over(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            is_whole = stream.take(so_far[0].tolist())
            return torch.tensor([is_whole or self.interrupted.is_set()], device=so_far.device)

        self.interrupted.clear()
        narrow = torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)
        with self._as_base(as_base), _minding_memory(), narrow:
            self._model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                generation_config=config,
                stopping_criteria=[is_over],
            )
        stream.end()
        unfinished: Ending = "interrupted" if self.interrupted.is_set() else "length"
        return Answer(stream.text, stream.tokens, "stop" if stream.has_stopped else unfinished)

    def _room(self, prompt_tokens: int) -> int:
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        if not 0 < prompt_tokens < limit:
            raise UsageError(
                "too_long",
                f"The prompt has {prompt_tokens:,} tokens, and the model takes from 1 to {limit - 1:,}.",
                "Ask something shorter. On a terminal, /new starts a new conversation.",
            )
        return int(limit - prompt_tokens)

    def _generation(self, max_tokens: int, temperature: float) -> Any:
        own = self._stops.generation
        settings = {name: own[name] for name in _SAMPLING if own.get(name) is not None}
        if temperature:
            settings["temperature"] = temperature
        else:
            settings = {name: value for name, value in settings.items() if not name.endswith(("_k", "_p"))}
        stops = list(self._stops.ids.values()) or None
        return GenerationConfig(
            max_new_tokens=max_tokens,
            do_sample=temperature > 0,
            eos_token_id=stops,
            pad_token_id=stops[0] if stops else None,
            **settings,
        )

    @contextmanager
    def _as_base(self, wanted: bool) -> Iterator[None]:
        """Either way there is one model in memory."""
        if not wanted:
            yield
        elif self._swapped is None:
            with self._model.disable_adapter():
                yield
        else:
            first, own = self._swapped
            assign(self._model, first)
            try:
                yield
            finally:
                assign(self._model, own)


def leaves_its_base(files: HeadFiles) -> bool:
    """Whether switching the adapter off gives the base. A trained bias would stay as it is."""
    adapter = files.genesis.adapter
    return adapter is not None and json.loads(adapter.config).get("bias", "none") == "none"


def _working_device(name: str) -> torch.device:
    try:
        return working_devices([name]).devices[0]
    except P2pdError as error:
        raise UsageError(error.reason, error.message, "Name another --device, or leave it out.") from None


def _fitting_dtype(files: HeadFiles, device: torch.device) -> torch.dtype:
    """In 16 bits the base stays a view of its file, and so leaves the host's memory to a learner."""
    if device.type == "cuda":
        return torch.bfloat16 if has_bf16(device) else torch.float16
    has_room = 2 * files.genesis.base.length < host_memory.available_bytes() / 2
    return torch.float32 if has_room else torch.bfloat16


@contextmanager
def _minding_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Use another --device, or `--precision bf16`. A running learner keeps its memory."
        raise P2pdError("out_of_memory", "The model does not fit the memory that is free.", remedy) from None
