"""The tokens at which a trained model ends its answer, for an export's `generation_config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from p2pd.core.learning import TrainSettings
from p2pd.data.encoding import Encoder
from p2pd.data.tokenizer import load_tokenizer, stop_ids


@dataclass(frozen=True)
class StopTokens:
    """A base model that was taught a chat template would write on past its answers without these."""

    ids: dict[str, int]
    phrases: list[str]  # endings of several tokens, which `eos_token_id` cannot hold
    generation: dict[str, Any]  # the source's settings

    @classmethod
    def of(cls, base: Mapping[str, Path], settings: TrainSettings) -> Self:
        tokenizer = load_tokenizer(base)
        own = stop_ids(base)
        encoder = Encoder(
            tokenizer, settings.sequence_length, stops=own, arguments=settings.template_arguments
        )
        ids, phrases = [*own, tokenizer.eos_token_id], []
        for closer in sorted(encoder.chats.closers()):
            tokens = tokenizer.encode(closer, add_special_tokens=False)
            if closer in tokenizer.get_added_vocab() or len(tokens) == 1:
                ids.append(tokens[-1])
            else:
                phrases.append(closer)
        known = [id_ for id_ in ids if id_ is not None and 0 <= id_ < len(tokenizer)]
        generation = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
        if "generation_config.json" in base:
            generation = json.loads(base["generation_config.json"].read_bytes())
        return cls({tokenizer.convert_ids_to_tokens(id_): id_ for id_ in known}, phrases, generation)

    def write(self, folder: Path) -> None:
        settings = {name: value for name, value in self.generation.items() if value is not None}
        settings.pop("_from_model_config", None)  # with it, transformers may prefer config.json's tokens
        if ids := list(self.ids.values()):
            settings["eos_token_id"] = ids if len(ids) > 1 else ids[0]
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
