"""Tiny random models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from p2pd.core.config import DataSettings
from p2pd.core.config_reader import check_settings
from p2pd.core.manifest import RunSettings
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import IGNORED, Encoder
from p2pd.data.spool import Spool, block_characters, spooling
from p2pd.learner.builtin.batches import Batches
from p2pd.learner.builtin.checkpoint import Checkpoint
from p2pd.learner.builtin.genesis import founding_model
from p2pd.learner.builtin.source import ModelSource
from p2pd.learner.builtin.tiny import tiny_tokenizer
from p2pd.learner.export import output_folder
from p2pd.learner.quantized.awq import AwqLinear
from p2pd.learner.quantized.nf4 import Nf4Linear
from p2pd.learner.ranks import topology
from tests.learner import architectures

ROOT = Path(__file__).parents[2]
AWQ_TINY = ROOT / "tests/fixtures/awq-tiny"
NEEDS_TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
TRAIN = {"learning_rate": 3e-3, "sequence_length": 32, "batch_size": 4, "warmup_steps": 2}


def batches_of(text: str, length: int = 16) -> Batches:
    """This rank's stream over a small text, whose spool is whole at once."""
    file = Path(f"{text}.{topology()[0]}.sqlite")
    with spooling(Dataset(text, DataSettings()), file, block_characters(length)):
        return Batches([Spool(file)], [None], Encoder(tiny_tokenizer(), length), "run", "peer")


def saved(model, folder: Path) -> str:
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def awq_folder(folder: Path, **quantization) -> str:
    """The AWQ fixture as a model source, which needs a tokenizer."""
    folder.mkdir(parents=True)
    shutil.copyfile(AWQ_TINY / "model.safetensors", folder / "model.safetensors")
    config = json.loads((AWQ_TINY / "config.json").read_text())
    config["quantization_config"] |= quantization
    (folder / "config.json").write_text(json.dumps(config))
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def first_model(source: str, folder: Path, checkpoint=None, protocol=2, **run):
    """The model of round 0, as the owner's node builds it. Its base is left in `folder`."""
    settings = check_settings({"name": "test", "model": {}, "train": TRAIN, **run}, RunSettings, "run.toml")
    start = checkpoint and Checkpoint.read(str(checkpoint))
    return founding_model(ModelSource(source), start, settings, folder, torch.device("cpu"), protocol)


def randomize_adapters(model, seed: int = 0):
    """A new adapter's B is zero, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.05)
    return model


def tokens(rows: int = 2, length: int = 16, seed: int = 0):
    return torch.randint(1, 256, (rows, length), generator=torch.Generator().manual_seed(seed))


def packed_row(examples, length: int):
    """A batch of one row, in which all tokens but each example's first count."""
    planes = [torch.stack([each, each, torch.arange(len(each))]) for each in examples]
    row = torch.zeros((3, length), dtype=torch.long)
    used = sum(map(len, examples))
    row[:, :used] = torch.cat(planes, dim=1)
    row[2, used:] = len(examples[-1]) + torch.arange(length - used)
    row[1, used:] = row[1, row[2] == 0] = IGNORED
    return row[None]


def logits(model):
    """In training mode, since bitsandbytes otherwise takes a bfloat16 path on some CPUs."""
    torch.manual_seed(0)  # some routers draw lots
    with torch.no_grad():
        return model.train()(input_ids=tokens(), use_cache=False).logits.float()


def limit_passes(model, tokens_: int):
    """Have the allocator refuse a larger pass, half way back through it, where it has left gradients."""

    def allocate(gradient):
        if gradient.shape[:-1].numel() > tokens_:
            torch.empty(1 << 60, dtype=torch.uint8, device=gradient.device)

    def watch(_module, _inputs, output):
        if output.requires_grad and output.shape[1] == 16:  # and so no probe's
            output.register_hook(allocate)

    model.get_decoder().layers[0].register_forward_hook(watch)


def written(out, *writers):
    with output_folder(out) as folder:
        for write in writers:
            write(folder)
    return out


def bits(model) -> dict[str, bytes]:
    return {
        path: value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        for path, value in model.state_dict().items()
    }


def edit(folder, change):
    file = Path(folder) / "model.safetensors"
    tensors = {path: value.clone() for path, value in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    return str(folder)


def configure(folder, **changes):
    file = Path(folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def random_awq(outputs: int, inputs: int, group_size: int):
    """`qweight`, `qzeros` and `scales`. The words use all 32 bits, so a trip through a float would show."""
    generator = torch.Generator().manual_seed(outputs * inputs)
    groups = inputs // group_size
    qweight, qzeros = (
        torch.randint(-(2**31), 2**31, (rows, outputs // 8), generator=generator).int()
        for rows in (inputs, groups)
    )
    return qweight, qzeros, (0.002 + 0.004 * torch.rand(groups, outputs, generator=generator)).half()


def mixed_model(rank: int = 2):
    """A Llama with every kind of projection: dense, AWQ and NF4, each with and without LoRA."""
    model = architectures.llama()
    for block in model.model.layers:
        attention = block.self_attn
        for name in ("q_proj", "k_proj"):
            layer = getattr(attention, name)
            setattr(attention, name, AwqLinear(*random_awq(layer.out_features, 64, 32), layer.bias.detach()))
        for name, nested in (("gate_proj", False), ("up_proj", True)):
            weight = getattr(block.mlp, name).weight.detach()
            setattr(
                block.mlp,
                name,
                Nf4Linear(*quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)),
            )
    config = LoraConfig(r=rank, target_modules=["q_proj", "gate_proj", "down_proj"])
    return randomize_adapters(get_peft_model(model, config))
