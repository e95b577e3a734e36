"""SmolLM2-135M on the benchmark's text. The first use downloads it."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.learning.tasks import Task
from benchmarks.learning.text import Corpus
from p2pd.core.learning import AdapterSettings
from p2pd.learner.libraries import tame_libraries

NAME = "HuggingFaceTB/SmolLM2-135M"
_HELD_OUT_ROWS = 32


def task(corpus: Corpus, length: int = 64, *, lora: bool = True) -> Task:
    tame_libraries()
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    tokens = (torch.tensor(tokenizer(text, verbose=False).input_ids) for text in corpus.texts)
    train, held_out = (each.unfold(0, length + 1, length) for each in tokens)
    held_out = held_out[:: max(1, len(held_out) // _HELD_OUT_ROWS)][:_HELD_OUT_ROWS]
    return Task(train, held_out, partial(_adapted, base) if lora else lambda _: copy.deepcopy(base), _losses)


def _adapted(base: Any, seed: int) -> nn.Module:
    import peft

    sharing_weights = copy.deepcopy(base, {id(tensor): tensor for tensor in base.parameters()})
    settings = AdapterSettings()
    config = peft.LoraConfig(r=settings.rank, lora_alpha=int(settings.alpha), target_modules="all-linear")
    torch.manual_seed(seed)
    return peft.get_peft_model(sharing_weights, config)


def _losses(models: Sequence[nn.Module], rows: Tensor) -> Tensor:
    losses = []
    for model, own in zip(models, rows, strict=True):
        logits = model(input_ids=own[:, :-1], use_cache=False).logits
        losses.append(functional.cross_entropy(logits.flatten(0, 1), own[:, 1:].flatten()))
    return torch.stack(losses)
