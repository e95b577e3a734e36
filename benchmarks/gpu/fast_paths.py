"""Parts of `make gpu-check`: each fast path against the plain one, on one device."""

from unittest.mock import patch

import torch
from torch._inductor import metrics

from benchmarks.gpu.models import SMALL
from benchmarks.gpu.sides import StockTrainer, our_trainer, random_awq, random_model, with_lora
from p2pd.learner.builtin.hardware import has_bf16
from p2pd.learner.fast import output_head
from p2pd.learner.fast.awq import compile_awq
from p2pd.learner.fast.muon_stacks import can_stack
from p2pd.learner.fast.overlap import compare as compare_overlap
from p2pd.learner.fast.self_check import TOLERANCES, SelfCheck, difference
from p2pd.learner.muon import updates
from p2pd.learner.quantized.awq import AwqLinear

LENGTHS = (20, 3, 41)


def whole_steps(device):
    """The gradient of packed rows with every fast path, against stock libraries on one example at a time."""
    found = {}
    for precision in ("fp32", "fp16", *(["bf16"] if has_bf16(device) or device.type == "cpu" else [])):
        for form in ("dense", "nf4"):
            with patch.dict(output_head.CHUNK_VALUES, {device.type: 16 * SMALL["vocab_size"]}):
                trainer, error = _step_against_stock(form, precision, device)
            assert not trainer.warnings, trainer.warnings
            # A whole model gathers the rounding of many operations.
            assert error < 2 * TOLERANCES[trainer.check.dtype], (
                f"{form} in {precision} differs by {error:.1e}."
            )
            found[f"The gradient of a step, {form} in {precision}"] = f"{error:.1e}"
        found |= {f"{name}, {precision}": f"{error:.1e}" for name, error in trainer.check.errors.items()}
    return found


def _step_against_stock(form, precision, device):
    sides = []
    for kind in (form, form.replace("nf4", "stock-nf4")):
        torch.manual_seed(0)
        sides.append(random_model(SMALL | {"dtype": "float32"}, kind, device))
    if form != "dense":
        sides = list(map(with_lora, sides))
        for ours, theirs in zip(*map(_trainable, sides), strict=True):
            theirs.data.copy_(ours.data.normal_(0, 0.05))
    examples = [torch.randint(256, (length,)) for length in LENGTHS]
    stock = StockTrainer(sides[1], device, torch.float32, False)
    for example in examples:
        (stock.loss(example[None]) * (len(example) - 1) / (sum(LENGTHS) - len(LENGTHS))).backward()
    row = torch.cat([torch.stack([each, each, torch.arange(len(each))]) for each in examples], 1)
    row[1, row[2] == 0] = -100
    trainer, seen = our_trainer(sides[0], device, 1, sum(LENGTHS), precision=precision), []
    trainer.optimizer.register_step_pre_hook(lambda *_: seen.append(_direction(trainer.model)))
    trainer.step([row[None]])
    assert seen, f"The step was skipped, {form} in {precision}."
    return trainer, difference(seen, [_direction(stock.model)])


def _trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def _direction(model):
    """Clipping changes only the gradient's length."""
    gradient = torch.cat([each.grad.flatten() for each in _trainable(model)])
    return gradient / gradient.norm()


def awq_kernel(device):
    check = SelfCheck(device, torch.bfloat16 if device.type == "cpu" or has_bf16(device) else torch.float16)
    layer = AwqLinear(*random_awq(256, 512, device))
    metrics.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):  # a cached kernel is not counted
        compile_awq(layer, check)
    assert not check.warnings, check.warnings
    kernels = metrics.generated_kernel_count
    assert kernels == 1, f"The compiler made {kernels} kernels."
    inputs = torch.randn(8, 512, device=device, requires_grad=True)
    with check.autocast():
        output = layer(inputs)
    output.sum().backward()
    again = metrics.generated_kernel_count - kernels
    return {
        "Kernels": kernels,
        "Compiled again in a pass each way": again,
        "Difference": f"{max(check.errors.values()):.1e}",
    }


def muon_stacks(device):
    check = SelfCheck(device, torch.float32)
    with patch.object(updates, "STACKING_DEVICES", (device.type,)):
        assert can_stack(check), check.warnings
    return {"Difference": f"{max(check.errors.values()):.1e}"}


def late_reading(device):
    """That the fused optimizer skips a bad step with no word from the host."""
    trainer = our_trainer(random_model(SMALL, "dense", device), device, 2, 32)
    trainer.reads_late = True
    batch = torch.randint(256, (2, 32))
    first = trainer.step([batch])
    before = [each.detach().clone() for each in _trainable(trainer.model)]
    with trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf):
        assert trainer.step([batch]) == first
    assert all(map(torch.equal, before, _trainable(trainer.model))), "A step with inf changed the weights."
    assert trainer.step([batch]) is None, "The skipped step was not reported."
    return {"A step with inf": "skipped on the device, and reported one step later"}


def overlap(device, folder):
    """A cut and an adopt in a thread, on a language model. The learner's own check has a smaller one."""
    error = compare_overlap(random_model(SMALL | {"dtype": "float32"}, "dense", device).to(device), folder)
    assert error < TOLERANCES[torch.float32], f"The cuts or the adopted weights differ by {error:.1e}."
    return {"Difference of the cuts and the adopted weights": f"{error:.1e}"}


def stepping_down(device):
    """Another user takes most of the card after the plan was made."""
    config = SMALL | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
    trainer = our_trainer(with_lora(random_model(config, "dense", device)), device, 16, 1024)
    first, batch = trainer.fit.plan, torch.randint(256, (16, 1024))
    trainer.step([batch])
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(
        torch.cuda.max_memory_allocated(device) / 3 / total_bytes, device
    )
    torch.cuda.empty_cache()
    losses = [trainer.step([batch]) for _ in range(3)]
    assert trainer.fit.plan != first, "It never ran out of memory."
    assert losses[-1] is not None, "The steps after it were skipped."
    return {"From": str(first), "To": str(trainer.fit.plan)}
