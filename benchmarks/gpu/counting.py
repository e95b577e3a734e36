"""Counting the memory and the traffic of a step on a large model, whose tensors have shapes but no values.

The real trainer runs, in bfloat16 and with the plan and the chunks that it takes on a GPU. Not counted are
CUDA's own memory, kernels' scratch space, and what the allocator loses between its blocks.
"""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu.sides import StockTrainer, our_trainer, random_model, with_lora
from p2pd.learner.builtin.plan import Hardware
from p2pd.learner.builtin.weighting import Weighting
from p2pd.learner.fast.output_head import CHUNK_VALUES, OutputHead
from p2pd.learner.quantized.awq import AwqLinear

CPU = torch.device("cpu")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "gemm_4bit")
_MOVE_NOTHING = ("_unsafe_view", "device", "detach", "empty", "empty_like")
_LOOKUPS = ("embedding", "index_select")  # they read only what they give


class Count(TorchDispatchMode):
    """The most bytes that are alive at once, and those that all operations but products read and write."""

    def __init__(self, alive=()):
        super().__init__()
        self.peak_bytes = self.moved_bytes = self.operations = self._bytes = 0
        self._storages = set()
        self._note(alive)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        name, outputs = function.overloadpacket.__name__, _tensors_in(result)
        if function.is_view:
            return result
        self._note(outputs)
        if name not in _MOVE_NOTHING:
            self.operations += 1
            if name not in _PRODUCTS and "attention" not in name:
                touched = outputs + (outputs if name in _LOOKUPS else _tensors_in((arguments, options)))
                self.moved_bytes += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in touched)
        return result

    def _note(self, tensors):
        for storage in (each.untyped_storage() for each in tensors):
            if storage._cdata not in self._storages:
                self._storages.add(storage._cdata)
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self._bytes)

    def _free(self, key, size_bytes):
        self._storages.remove(key)
        self._bytes -= size_bytes


def _tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


@torch.library.custom_op("p2pd_benchmarks::unpack", mutates_args=())
def _one_kernel(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    shifts: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Stands for the compiled AWQ kernel. `make gpu-check` sees that the compiler does make a single one."""
    raise NotImplementedError("only its shapes are asked for")


@_one_kernel.register_fake
def _(qweight, qzeros, scales, shifts, dtype):
    return qweight.new_empty((len(qweight), scales.shape[1]), dtype=dtype)


@contextmanager
def _as_on_a_card(free_bytes):
    is_autocast_enabled = torch.is_autocast_enabled
    hardware = Hardware("cuda", 1, free_bytes, has_bf16=True)
    with (
        patch("p2pd.learner.builtin.trainer.hardware_of", return_value=hardware),
        # PEFT skips its casts around bitsandbytes if autocast is on, and asks that only of CUDA.
        patch("torch.is_autocast_enabled", lambda kind="cpu": is_autocast_enabled(kind)),
        patch.dict(CHUNK_VALUES, cpu=CHUNK_VALUES["cuda"]),
        patch.object(torch.nn.Module, "to", lambda module, *_, **__: module),  # all is on the CPU already
    ):
        yield


def _without_values(config, form, lora):
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        model = random_model(config, form, CPU)
        model = with_lora(model) if lora else model
    return model


def _alive_in(trainer):
    return [*trainer.model.parameters(), *_tensors_in(list(trainer.optimizer.state.values()))]


def _give_the_optimizer_its_state(trainer):
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()


def count_ours(config, form, rows, length, *, lora=True, free_bytes=1 << 40, compiled=True, **node):
    """The count of one whole step, and the `Fit` that planned it."""
    with _as_on_a_card(free_bytes):
        model = _without_values(config, form, lora)
        trainer = our_trainer(model, CPU, rows, length, **node)
        for layer in model.modules():
            if compiled and isinstance(layer, AwqLinear):
                layer.unpack = _one_kernel
        # These are measured on values. This is what they come to for Llama and Qwen.
        trainer.isolation.packs = trainer._has_measured = True
        trainer.forward.head = OutputHead(model.get_output_embeddings(), config["vocab_size"])
        _give_the_optimizer_its_state(trainer)
        batches = [torch.zeros(rows, length, dtype=torch.long)]
        with Count(_alive_in(trainer)) as count:
            trainer._accumulate(batches, Weighting(batches, trainer._ranks))
            trainer._finish_gradients()
            trainer._update()
    return count, trainer.fit


def count_stock(config, rows, length):
    """Of a step of QLoRA, with checkpointing."""
    with _as_on_a_card(0):
        trainer = StockTrainer(_without_values(config, "stock-nf4", True), CPU, torch.bfloat16, True)
        _give_the_optimizer_its_state(trainer)
        with Count(_alive_in(trainer)) as count:
            trainer.step([torch.zeros(rows, length, dtype=torch.long)])
    return count


def moved_bytes(count, config):
    """Every layer moves the same, so two and three give the figure for all."""
    one, two = (count(config | {"num_hidden_layers": layers}).moved_bytes for layers in (2, 3))
    return one + (two - one) * (config["num_hidden_layers"] - 2)
