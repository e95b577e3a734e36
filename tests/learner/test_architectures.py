"""Each family of models, from a stock checkpoint to an export, judged by stock transformers and PEFT.

`make test` takes a sample, and `make test-architectures` takes all.
"""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import p2pd
from p2pd.learner.builtin.genesis import make_genesis
from p2pd.learner.builtin.models import files_in, run_model
from p2pd.learner.export import Export
from p2pd.learner.link import DaemonLink
from p2pd.learner.merged import export_merged
from tests.learner import zoo
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import TRAIN, logits, saved, tokens, written

CPU = torch.device("cpu")
pytestmark = pytest.mark.slow

# "nf4" is packed by the founder, and "ready" by stock transformers.
FORMS = ("dense", "nf4", "ready", "whole")
SAMPLE = [
    ("falcon_h1", "dense"),
    ("gemma3", "ready"),
    ("gemma3", "whole"),
    ("jamba", "ready"),
    ("llama4_text", "dense"),
    ("mamba", "dense"),
    ("mamba", "nf4"),
    ("mistral3", "nf4"),
    ("mixtral", "ready"),
    ("qwen2_5_vl", "dense"),
    ("qwen3_5", "dense"),
    ("qwen3_moe", "whole"),
]
# bitsandbytes packs none of Falcon's layers, and stock transformers cannot reload the others in 4 bits.
NOT_IN_STOCK = {(name, form) for name in ("falcon", "llama4_text") for form in ("nf4", "ready")}
NOT_IN_STOCK.add(("mamba", "ready"))
ALL = [(name, form) for name in zoo.SETTINGS for form in FORMS if (name, form) not in NOT_IN_STOCK]
CASES = ALL if zoo.TAKE_ALL else SAMPLE


def source_in(form, name, folder):
    dense = zoo.checkpoint(name, folder / "dense")
    return saved(zoo.load_in_4_bits(name, dense), folder / "ready") if form == "ready" else dense


def stock_base(name, form, source, run_base):
    if form != "nf4":
        return zoo.load(name, source, device_map="cpu")
    if name == "mamba":  # stock would pack its `dt_proj`, and then fail
        return zoo.load(name, run_base, device_map="cpu")
    return zoo.load_in_4_bits(name, source)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_it_trains_and_exports_as_stock_libraries_compute(new_daemon, tmp_path, name, form):
    source = source_in(form, name, tmp_path)
    run = {"model": {"quantization": "nf4" if form == "nf4" else "none"}, "train": TRAIN}
    daemon = new_daemon(run if form == "whole" else run | {"adapter": {}}, model_source=source)
    with DaemonLink(daemon.home) as link:
        make_genesis(link, daemon.settings, daemon.home.settings(), tmp_path / "scratch", CPU)
    trainer = new_trainer(run_model(daemon.genesis, files_in(daemon.base_folder)), CPU, learning_rate=0.01)
    model, stock = trainer.model, stock_base(name, form, source, daemon.base_folder)

    with p2pd.attach(model, daemon.home.path):
        before = logits(model)
        torch.manual_seed(0)
        expected = float(stock.train()(input_ids=tokens(), labels=tokens(), use_cache=False).loss.detach())
        torch.manual_seed(0)
        assert trainer.step([tokens()]) == pytest.approx(expected, abs=1e-5)
        trainable = {path for path, parameter in model.named_parameters() if parameter.requires_grad}
        assert len(trainer.optimizer.state) == len(trainable), "something trainable got no gradient"
        daemon.order_head({path: model.state_dict()[path] for path in daemon.tip()})
    after = logits(model)
    assert (after - before).abs().max() > 1e-2

    export = Export(daemon.head_files(), stock_names=True)
    if form == "whole":
        whole = written(tmp_path / "whole", export.whole)
    else:
        adapter = written(tmp_path / "adapter", export.adapter)
        assert torch.allclose(logits(PeftModel.from_pretrained(stock, adapter)), after, atol=1e-4)
        whole = written(tmp_path / "merged", lambda folder: export_merged(export, folder))
    assert torch.allclose(logits(zoo.load(name, whole)), after, atol=1e-4)
    assert (
        load_file(whole / "model.safetensors").keys()
        == load_file(tmp_path / "dense/model.safetensors").keys()
    )
