"""A home's head as a model to compute with, outside any run."""

from typing import Any

import torch

from p2pd.core.errors import UsageError
from p2pd.core.home import Home
from p2pd.learner.builtin.placement import place
from p2pd.learner.libraries import tame_libraries
from p2pd.learner.torch_state import assign
from p2pd.store.store import HeadFiles, Store
from p2pd.tensors.safetensors_file import read_file


def head_model(files: HeadFiles, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    """The built-in learner's model at that head. `dtype` is that of its frozen tensors."""
    from p2pd.learner.builtin.models import run_model

    if "config.json" not in files.base:
        raise UsageError(
            "no_base",
            "This run was founded by an attached script, so its nodes do not hold the architecture.",
            "Export it as it is, and load that into your own model.",
        )
    model = run_model(files.genesis, files.base)
    place(model, torch.device(device), dtype)
    assign(model, read_file(files.weights))
    return model.eval()


def sample_text(home: Home, prompt: str, tokens: int) -> str:
    """`prompt` and up to `tokens` more tokens, drawn from the tip. One tip always gives one text."""
    tame_libraries()
    from p2pd.data.tokenizer import load_tokenizer

    with Store(home) as store:
        files = store.head_files()
    model, tokenizer = head_model(files), load_tokenizer(files.base)
    start = tokenizer(prompt or "\n", return_tensors="pt")["input_ids"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        output = model.generate(
            input_ids=start,
            attention_mask=torch.ones_like(start),
            max_new_tokens=tokens,
            do_sample=True,
            temperature=0.7,
            top_k=20,
            pad_token_id=tokenizer.eos_token_id,
        )
    return str(tokenizer.decode(output[0], skip_special_tokens=True))
