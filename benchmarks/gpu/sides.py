"""The two sides of a comparison: p2pd's trainer, and a plain loop over stock libraries."""

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState, get_4bit_type
from peft import LoraConfig, get_peft_model
from torch import nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from p2pd.core.config import NodeSettings
from p2pd.core.learning import TrainSettings
from p2pd.learner.builtin.models import empty_model
from p2pd.learner.builtin.trainer import Trainer
from p2pd.learner.quantized.awq import AwqLinear
from p2pd.learner.quantized.nf4 import Nf4Linear

AWQ_GROUP = 128


def random_model(config, form, device):
    """`form` is "dense", "nf4", "awq" or "stock-nf4". It is made where it trains, so that takes seconds."""
    with unset_fake_temporarily():
        model = empty_model(config)
    dtype = torch.float16 if form == "awq" else getattr(torch, config["dtype"])
    for path, layer in list(model.named_modules()):
        if form != "dense" and isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings():
            bias = None if layer.bias is None else torch.zeros(layer.out_features, dtype=dtype, device=device)
            model.set_submodule(
                path, _quantised(layer.out_features, layer.in_features, bias, form, dtype, device)
            )
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            if empty.is_meta:
                values = torch.empty(empty.shape, dtype=dtype, device=device)
                setattr(
                    module,
                    name,
                    nn.Parameter(values.fill_(1) if empty.ndim == 1 else values.normal_(0, 0.02)),
                )
    model.tie_weights()
    model.is_loaded_in_4bit = form == "stock-nf4"  # by which PEFT chooses its layer for bitsandbytes
    return model


def random_awq(outputs, inputs, device):
    groups = inputs // AWQ_GROUP
    qweight, qzeros = (
        torch.randint(-(2**31), 2**31 - 1, (rows, outputs // 8), dtype=torch.int32, device=device)
        for rows in (inputs, groups)
    )
    return qweight, qzeros, torch.full((groups, outputs), 0.002, dtype=torch.float16, device=device)


def _quantised(outputs, inputs, bias, form, dtype, device):
    if form == "awq":
        return AwqLinear(*random_awq(outputs, inputs, device), bias)
    packed = torch.randint(256, (outputs * inputs // 2, 1), dtype=torch.uint8, device=device)
    scales = torch.full((outputs * inputs // 64,), 0.03, device=device)
    state = QuantState(scales, torch.Size((outputs, inputs)), get_4bit_type("nf4", device), 64, "nf4", dtype)
    if form == "nf4":
        return Nf4Linear(packed, state, bias)
    with unset_fake_temporarily():
        layer = bnb.nn.Linear4bit(inputs, outputs, bias is not None, dtype, False, "nf4", device="meta")
    if type(packed) is torch.Tensor:
        layer.weight = bnb.nn.Params4bit(
            packed, False, state, 64, False, "nf4", module=layer, bnb_quantized=True
        )
    else:  # a tensor without values can be of no other class
        layer.weight = nn.Parameter(packed, requires_grad=False)
        vars(layer.weight).update(quant_state=state, compress_statistics=False, quant_type="nf4")
    layer.bias = None if bias is None else nn.Parameter(bias)
    return layer


def with_lora(model, rank=16):
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return get_peft_model(model, config)


def our_trainer(model, device, rows, length, optimizer="adamw", **node):
    settings = TrainSettings(batch_size=rows, sequence_length=length, optimizer=optimizer)
    return Trainer(model, settings, device, NodeSettings(**node))


class StockTrainer:
    """What transformers' Trainer does in a step, with none of its bookkeeping.

    It does not call `prepare_model_for_kbit_training`, which would make it larger and slower.
    """

    def __init__(self, model, device, dtype, checkpointing):
        self.model, self._device, self._dtype = model.to(device).train(), device, dtype
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.trainable = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trainable, lr=2e-4, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, 2.0**14, enabled=dtype == torch.float16)

    def loss(self, batch):
        batch = batch.to(self._device)
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def step(self, batches):
        (batch,) = batches
        loss = self.loss(batch)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.trainable, 1.0)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()
