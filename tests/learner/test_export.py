"""Exports are judged by stock libraries: what those load must compute what the run's model computes."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import p2pd
from p2pd.core.errors import P2pdError, UsageError
from p2pd.learner.adapters.records import record_of, restore
from p2pd.learner.builtin.genesis import make_genesis
from p2pd.learner.builtin.models import files_in, run_model
from p2pd.learner.builtin.tiny import tiny_model
from p2pd.learner.export import Export, require_free
from p2pd.learner.head_model import head_model
from p2pd.learner.link import DaemonLink
from p2pd.learner.merged import export_merged
from p2pd.tensors.recognise import EXTENSIONS
from tests.learner import architectures
from tests.learner.support import (
    TRAIN,
    awq_folder,
    bits,
    first_model,
    randomize_adapters,
    saved,
    tokens,
    written,
)
from tests.learner.test_attach import Mixed

CPU = torch.device("cpu")
pytestmark = pytest.mark.slow


@pytest.fixture
def trained(new_daemon, tmp_path):
    """The files of round 1 of a built-in run, whose exchanged tensors have all moved."""

    def train(source="tiny", **run):
        daemon = new_daemon({"model": {}, "train": TRAIN, **run}, model_source=source)
        with DaemonLink(daemon.home) as link:
            make_genesis(link, daemon.settings, daemon.home.settings(), tmp_path / "scratch", CPU)
        model = run_model(daemon.genesis, files_in(daemon.base_folder))
        with p2pd.attach(model, daemon.home.path):
            torch.manual_seed(0)
            daemon.order_head({path: t + 0.02 * torch.randn_like(t) for path, t in daemon.tip().items()})
        return daemon.head_files()

    return train


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=tokens()).logits.float()


def stock(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", ["llama", "gpt2", "experts"])
def test_a_full_run_loads_in_stock_transformers(trained, tmp_path, name):
    files = trained(saved(getattr(architectures, name)().bfloat16(), tmp_path / "source"))
    out = written(tmp_path / "out", Export(files).whole)
    assert "model.safetensors" not in files.base
    assert torch.equal(logits(stock(out)), logits(head_model(files)))
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.decode(tokenizer("Größe 7\n")["input_ids"]) == "Größe 7\n"


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        ("llama", {}),
        ("llama", {"rslora": True, "rank": 3, "targets": ["q_proj", "lm_head", "embed_tokens"]}),
        ("llama", {"dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        ("gpt2", {"bias": "lora_only"}),
        ("experts", {}),
    ],
    ids=str,
)
def test_an_adapter_loads_in_stock_peft_and_merges(trained, tmp_path, name, adapter):
    source = saved(getattr(architectures, name)(), tmp_path / "source")
    export = Export(trained(source, adapter=adapter))
    expected = logits(head_model(export.files))
    out = written(tmp_path / "out", export.adapter, export.base)
    assert (expected - logits(stock(source))).abs().max() > 1e-3
    for base in (source, out / "base"):
        assert torch.equal(logits(PeftModel.from_pretrained(stock(base), out)), expected)
    merged = written(tmp_path / "merged", lambda folder: export_merged(export, folder))
    assert torch.allclose(logits(stock(merged)), expected, atol=1e-5)
    assert export.files.genesis.adapter.only_adapters == adapter.keys().isdisjoint({"dora", "bias"})
    assert export.files.genesis.base.id == "source"
    # What was exported starts another run.
    again = first_model(source, tmp_path / "again", out, adapter=adapter)
    assert torch.equal(logits(again), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2", "awq"])
def test_a_quantised_run_exports_and_merges(trained, tmp_path, name):
    if name == "awq":
        files = trained(awq_folder(tmp_path / "source"), adapter={})
    else:
        source = saved(getattr(architectures, name)(), tmp_path / "source")
        files = trained(source, adapter={}, model={"quantization": "nf4"})
    export, expected = Export(files), logits(head_model(files))
    merged = written(tmp_path / "merged", lambda folder: export_merged(export, folder))
    assert torch.allclose(logits(stock(merged)), expected, atol=1e-4)
    if name != "awq":
        out = written(tmp_path / "out", export.adapter, export.base)
        model = PeftModel.from_pretrained(stock(out / "base", device_map="cpu"), out)
        # In evaluation mode bitsandbytes takes a bfloat16 path on some CPUs.
        assert torch.allclose(logits(model), expected, atol=0.02)


def test_the_ledgers_record_restores_into_a_model(trained):
    files = trained(adapter={})
    model = run_model(files.genesis, files.base)
    restore(model, record_of(files), "tiny")
    assert bits(model) == bits(head_model(files))
    with pytest.raises(UsageError, match="full checkpoint"):
        record_of(trained(adapter={"dora": True}))


def test_a_run_that_trains_more_than_adapters_exchanges_it_all_and_says_so(trained, caplog):
    files = trained(adapter={"modules_to_save": ["norm"]})
    assert any("modules_to_save" in path for path in load_file(files.weights))
    assert "is no adapter, so each round exchanges all trainable tensors" in caplog.text


def test_every_format_starts_another_run(trained, tmp_path):
    files = trained()
    for format in EXTENSIONS:
        out = written(tmp_path / format, Export(files, format).whole)
        (file,) = out.glob("*model.*")
        assert bits(first_model("tiny", out / "again", file)) == bits(head_model(files))
    assert torch.equal(logits(stock(tmp_path / "torch")), logits(head_model(files)))
    assert stock(written(tmp_path / "half", Export(files, precision="half").whole)).dtype == torch.float16


def test_an_attached_model_exports_its_whole_state_dict(daemon, tmp_path):
    model, fresh = Mixed(), Mixed()
    torch.nn.init.normal_(model.fixed.weight)
    torch.nn.init.normal_(model.table.weight)
    p2pd.attach(model, daemon.home.path).close()
    out = written(tmp_path / "out", Export(daemon.head_files()).whole)
    fresh.load_state_dict(load_file(out / "model.safetensors"), strict=True)
    assert bits(fresh) == bits(model)


def lora(name="default", **settings):
    return get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], **settings), adapter_name=name)


def test_an_attached_peft_model_pins_no_file_and_exports_an_adapter(daemon, tmp_path):
    model = randomize_adapters(lora("mine"))
    p2pd.attach(model, daemon.home.path, base_id="org/tiny").close()
    out = written(tmp_path / "out", Export(daemon.head_files()).adapter)
    assert daemon.head_files().base == {}
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == "org/tiny"
    assert torch.equal(logits(PeftModel.from_pretrained(tiny_model(), out)), logits(model))


def test_a_script_on_stock_bitsandbytes_founds_joins_and_exports(daemon, tmp_path):
    source = saved(architectures.llama(), tmp_path / "source")

    def base(**settings):
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
        config = BitsAndBytesConfig(load_in_4bit=True, **settings)
        return AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")

    first, second, other = (
        get_peft_model(each, LoraConfig(target_modules=["q_proj"]))
        for each in (base(), base(), base(bnb_4bit_quant_type="fp4"))
    )
    p2pd.attach(randomize_adapters(first), daemon.home.path).close()
    second.train()(input_ids=tokens(), labels=tokens()).loss.backward()
    p2pd.attach(second, daemon.home.path).close()
    with pytest.raises(P2pdError, match="bitsandbytes__"):
        p2pd.attach(other, daemon.home.path)
    assert daemon.genesis.adapter.layers == {"nf4+lora": 2, "nf4": 12, "dense": 1}
    out = written(tmp_path / "out", Export(daemon.head_files()).adapter)
    assert torch.equal(logits(second), logits(first))
    assert torch.equal(logits(PeftModel.from_pretrained(base(), out)), logits(first))


def test_a_script_joins_a_run_of_the_built_in_learner(new_daemon, tmp_path):
    source = saved(architectures.llama().bfloat16(), tmp_path / "source")
    daemon = new_daemon({"model": {}, "train": TRAIN, "adapter": {}}, model_source=source)
    with DaemonLink(daemon.home) as link:
        make_genesis(link, daemon.settings, daemon.home.settings(), tmp_path / "scratch", CPU)
    model = get_peft_model(stock(source), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    p2pd.attach(model, daemon.home.path).close()
    assert all(torch.equal(model.get_parameter(path), value) for path, value in daemon.tip().items())


def test_another_adapter_or_base_is_refused_by_name(daemon, new_daemon):
    p2pd.attach(lora(), daemon.home.path).close()
    p2pd.attach(lora(lora_dropout=0.1).double(), daemon.home.path).close()
    other_base, two = lora(), lora()
    other_base.get_base_model().model.norm.weight.data[0] += 0.5
    two.add_adapter("second", LoraConfig(target_modules=["q_proj"]))
    for model, message in (
        (lora(lora_alpha=32), "`lora_alpha` = 8, but this model's has 32"),
        (lora(r=4), "`r` = 8"),
        (lora(use_rslora=True), "use_rslora"),
        (lora(use_dora=True), "use_dora"),
        (lora(bias="all"), "`bias`"),
        (lora(modules_to_save=["norm"]), "modules_to_save"),
        (lora(init_lora_weights="pissa"), "pissa"),
        (get_peft_model(tiny_model(), IA3Config()), "IA3"),
        (two, "2 adapters"),
        (tiny_model(), "has none"),
        (other_base, "fingerprint"),
    ):
        with pytest.raises(P2pdError, match=message):
            p2pd.attach(model, daemon.home.path)


def test_output_is_whole_or_absent_and_force_spares_other_files(trained, tmp_path):
    export, out = Export(trained(adapter={})), tmp_path / "place/out"
    with pytest.raises(ZeroDivisionError):
        written(out, export.adapter, lambda folder: 1 / 0)
    assert list(out.parent.iterdir()) == []
    (written(out, export.adapter) / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        require_free(out, force=False)
    with pytest.raises(UsageError, match="not a folder"):
        require_free(out / "notes.txt", force=True)
    written(out, lambda folder: export_merged(export, folder))
    assert sorted(path.name for path in out.iterdir()) == [
        "config.json",
        "model.safetensors",
        "notes.txt",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
