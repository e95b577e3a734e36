"""Each fast path against the plain one, and that a broken one gives way."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from p2pd.learner.builtin.tiny import tiny_model
from p2pd.learner.fast import attention, late_reading, output_head
from p2pd.learner.fast.awq import compile_awq
from p2pd.learner.fast.lora import FusedLora
from p2pd.learner.fast.overlap import can_overlap
from p2pd.learner.fast.self_check import SelfCheck
from p2pd.learner.muon import ShardedMuon, updates
from p2pd.learner.quantized.awq import AwqLinear, unpack
from p2pd.learner.replica import Replica
from tests.learner import architectures, zoo
from tests.learner.rank_scenarios import new_trainer
from tests.learner.support import mixed_model, packed_row, random_awq, randomize_adapters, tokens
from tests.learner.test_losses import PAIRS, assert_equal, batch_of, gradient, loss_and_gradient

CPU = torch.device("cpu")
VOCABULARY = 1009


class Operations(TorchDispatchMode):
    """The name of each operation, with the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not function.is_view:
            shapes = [each.shape for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            self.seen.append((function.overloadpacket.__name__, shapes))
        return result


def by_stock(model, batch):
    model = copy.deepcopy(model).train()
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    return float(loss.detach()), gradient(model)


def built(name, **settings):
    config = zoo.AutoConfig.for_model(name, **copy.deepcopy(zoo.SETTINGS[name]) | settings)
    torch.manual_seed(0)
    return zoo.auto_class(name).from_config(config)


def adapted(model, **settings):
    config = LoraConfig(task_type="CAUSAL_LM", r=4, **{"target_modules": "all-linear"} | settings)
    return randomize_adapters(get_peft_model(model, config))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(output_head.CHUNK_VALUES, "cpu", 7 * VOCABULARY)


@pytest.mark.parametrize(
    "make",
    [
        lambda: built("llama"),
        lambda: built("gemma2", final_logit_softcapping=2.0),
        lambda: built("granite", logits_scaling=3.0),
        lambda: built("mixtral", output_router_logits=True, router_aux_loss_coef=0.5),
        lambda: adapted(built("qwen2"), modules_to_save=["lm_head"]),
        lambda: adapted(built("qwen2"), target_modules=["lm_head", "q_proj"]),
        lambda: adapted(built("gpt2"), fan_in_fan_out=True),
    ],
    ids=["tied", "capped", "scaled", "balanced", "saved-head", "adapted-head", "conv1d"],
)
def test_the_loss_and_gradient_are_those_of_stock_libraries(make, small_chunks, caplog):
    model, batch = make(), tokens(2, 40)
    assert_equal(loss_and_gradient(model, [batch]), by_stock(model, batch))
    assert "is off" not in caplog.text


@pytest.mark.parametrize("action", ["step", "mean_loss"])
@pytest.mark.parametrize("batch", [tokens(2, 40), batch_of("text_pair", PAIRS)], ids=["text", "pairs"])
def test_the_logits_never_exist_whole(small_chunks, batch, action):
    trainer = new_trainer(adapted(built("llama", vocab_size=VOCABULARY)), CPU)
    trainer.mean_loss([batch])
    with Operations() as operations:
        getattr(trainer, action)([batch])
    shapes = [shape for _, shapes in operations.seen for shape in shapes if shape[-1:] == (VOCABULARY,)]
    assert max(shape[:-1].numel() for shape in shapes) == 7


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda output: output.logits.clamp_(max=1), "does more to its logits"),
        (lambda output: output.loss is None or output.loss.add_(1), "differs from the plain one"),
    ],
)
def test_a_model_with_a_loss_of_its_own_keeps_it_and_is_warned_of(change, cause):
    model = built("llama")

    class Odd(type(model)):
        def forward(self, **arguments):
            change(output := super().forward(**arguments))
            return output

    model.__class__ = Odd
    trainer = new_trainer(copy.deepcopy(model), CPU)
    assert trainer.step([tokens()]) == pytest.approx(by_stock(model, tokens())[0], abs=1e-5)
    (warning,) = trainer.warnings
    assert warning.startswith("The loss in chunks is off on cpu")
    assert cause in warning
    assert trainer.forward.head is None


def test_pairs_get_the_same_loss_in_chunks_as_from_whole_logits(small_chunks, monkeypatch):
    model, pairs = adapted(tiny_model(), modules_to_save=["lm_head"]), [batch_of("text_pair", PAIRS)]
    in_chunks = loss_and_gradient(model, pairs)
    monkeypatch.setattr(type(model.get_base_model()), "get_output_embeddings", lambda _: None)
    assert_equal(in_chunks, loss_and_gradient(model, pairs))


def test_lora_makes_no_pass_over_its_activations_but_for_products(device):
    model = adapted(architectures.llama().bfloat16())
    trainer = new_trainer(model, device, precision="bf16")
    layer = model.get_decoder().layers[0].mlp.up_proj
    inputs = torch.ones(5, 7, 64, dtype=torch.bfloat16, device=device)
    with Operations() as operations, trainer.check.autocast():
        layer(inputs)
    assert {name for name, shapes in operations.seen if shapes[0][0] in (5, 35)} <= {"mm", "addmm", "addmm_"}


def test_a_fast_path_that_is_wrong_gives_way(monkeypatch):
    monkeypatch.setattr(FusedLora, "forward", lambda self, x: super(FusedLora, self).forward(x) * 1.01)
    model = mixed_model()
    trainer = new_trainer(copy.deepcopy(model), CPU)
    assert trainer.step([tokens()]) == pytest.approx(by_stock(model, tokens())[0], abs=1e-5)
    (warning,) = trainer.warnings
    assert (
        "The fused LoRA product is off on cpu, since its result differs from the plain one by 0.02" in warning
    )


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_loss_is_read_late_only_if_the_device_skips_a_bad_step(device, monkeypatch, is_sound):
    monkeypatch.setattr("p2pd.learner.builtin.trainer._LATE_DEVICES", (device.type,))
    if not is_sound:
        monkeypatch.setattr(late_reading, "skip_unless_finite", lambda *_: None)
    trainer = new_trainer(tiny_model(), device)
    assert trainer.reads_late == is_sound
    assert ("Reading the loss late is off" in str(trainer.warnings)) != is_sound


@pytest.mark.parametrize("is_sound", [True, False])
def test_muon_takes_stacks_only_if_they_give_its_updates(device, monkeypatch, is_sound):
    def orthogonalize(matrix, dtype, real=updates.orthogonalize):
        dimensions.add(matrix.ndim)
        return real(matrix if is_sound or matrix.ndim == 2 else matrix.flip(0), dtype)

    dimensions = set()
    monkeypatch.setattr(updates, "STACKING_DEVICES", (device.type,))
    monkeypatch.setattr(updates, "orthogonalize", orthogonalize)
    trainer = new_trainer(tiny_model(), device, optimizer="muon")
    dimensions.clear()
    trainer.step([tokens()])
    assert dimensions == {3 if is_sound else 2}
    assert ("Muon in stacks is off" in str(trainer.warnings)) != is_sound


@pytest.mark.parametrize("broken", [None, "mark_snapshot", "stage"])
def test_cuts_overlap_only_if_they_equal_those_that_block(device, monkeypatch, broken):
    if broken:
        monkeypatch.setattr(Replica, broken, lambda _, head=(): {path: 2 * head[path] for path in head})
    check = SelfCheck(device, torch.bfloat16)
    assert can_overlap(check) == (not broken)
    assert ("its result differs" in str(check.warnings)) == bool(broken)


def test_awq_may_be_unpacked_more_exactly_than_its_scales(monkeypatch):
    def in_float32(qweight, qzeros, scales, shifts, dtype):
        """As the compiler's kernel, which rounds only its result."""
        return unpack(qweight, qzeros, scales.float(), shifts, dtype)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: in_float32)
    layer, check = AwqLinear(*random_awq(64, 64, 32)), SelfCheck(CPU, torch.float32)
    compile_awq(layer, check)
    assert (layer.unpack, check.warnings) == (in_float32, [])


def test_without_a_compiler_awq_is_unpacked_plainly(monkeypatch):
    def no_compiler(*_arguments):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC.")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: no_compiler)
    layer, check = AwqLinear(*random_awq(64, 64, 32)), SelfCheck(CPU, torch.float32)
    compile_awq(layer, check)
    assert layer.unpack is unpack
    assert "RuntimeError: Failed to find C compiler. Please specify via CC. The plain" in check.warnings[0]


def test_without_its_library_nf4_is_unpacked_plainly(device, monkeypatch):
    def no_library(*_arguments):
        raise RuntimeError("libnvJitLink.so.13: cannot open shared object file")

    model = mixed_model()
    expected = by_stock(model, tokens())
    monkeypatch.setattr("p2pd.learner.quantized.nf4.dequantize_4bit", no_library)
    trainer = new_trainer(copy.deepcopy(model), device)
    assert trainer.step([tokens()]) == pytest.approx(expected[0], abs=1e-4)
    (warning,) = trainer.warnings
    assert warning.startswith(f"bitsandbytes' NF4 kernel is off on {device}, since it fails with")


def test_cudnn_is_kept_from_rows_of_any_length(monkeypatch):
    def attend(*arguments, real=attention.sdpa_attention_forward, **options):
        allowed[arguments[1].shape[2]] = torch.backends.cuda.cudnn_sdp_enabled()
        return real(*arguments, **options)

    trainer, allowed = new_trainer(built("qwen2", max_position_embeddings=128), CPU), {}
    monkeypatch.setattr(attention, "sdpa_attention_forward", attend)
    trainer.step([tokens(1, 37), tokens(1, 128)])
    assert (allowed[37], allowed[128]) == (False, True)


def test_packed_rows_are_attended_without_a_mask(monkeypatch):
    trainer, seen = new_trainer(built("qwen2"), CPU), []
    assert trainer.isolation.packs
    real = attention.scaled_dot_product_attention
    monkeypatch.setattr(
        attention,
        "scaled_dot_product_attention",
        lambda q, *rest, **more: seen.append(q.shape[2]) or real(q, *rest, **more),
    )
    trainer.step([torch.cat([packed_row([tokens(1, n)[0] for n in row], 32) for row in ([20, 12], [5, 20])])])
    assert seen == [20, 12, 5, 27] * 2


def test_examples_stay_apart_under_attention_dropout():
    trainer = new_trainer(built("gpt2", attn_pdrop=0.5), CPU)
    assert trainer.isolation.packs
    assert (trainer.forward.attention.is_on, trainer.warnings) == (True, [])


def test_a_model_that_does_not_hand_down_the_bounds_gets_its_mask_back():
    def drop_bounds(_module, arguments, options):
        return arguments, {name: value for name, value in options.items() if name != "p2pd_examples"}

    model = built("llama")
    model.model.layers[1].self_attn.register_forward_pre_hook(drop_bounds, with_kwargs=True)
    trainer = new_trainer(model, CPU)
    assert trainer.isolation.packs
    assert not trainer.forward.attention.is_on
    assert "examples would see each other" in trainer.warnings[0]


@pytest.mark.skipif(attention._varlen_attn() is None, reason="this PyTorch has no variable-length kernel")
def test_the_variable_length_kernel_takes_our_arguments():
    """Only its shapes are computed, which needs no GPU."""
    inputs = [
        torch.empty(30, heads, 64, dtype=torch.bfloat16, device="meta").requires_grad_()
        for heads in (8, 2, 2)
    ]
    examples = attention.Examples.of([10, 20], torch.device("meta"), attention.at_once)
    with Operations() as operations:
        output = attention.at_once(*inputs, examples, 0.1)
    assert "_varlen_attn" in dict(operations.seen)
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [each.shape for each in (output, *gradients)] == [each.shape for each in (inputs[0], *inputs)]


def test_muon_in_stacks_takes_the_same_step_in_far_fewer_operations(monkeypatch):
    def step(devices):
        monkeypatch.setattr(updates, "STACKING_DEVICES", devices)
        model = adapted(architectures.llama(num_hidden_layers=6))
        optimizer = ShardedMuon(model, lr=0.1)
        model(input_ids=tokens(), labels=tokens()).loss.backward()
        with Operations() as operations:
            optimizer.step()
        products = [name for name, _ in operations.seen if name.endswith("mm")]
        return torch.cat([each.flatten() for each in model.parameters()]), len(products)

    (single, many), (stacked, few) = step(()), step(("cpu",))
    assert torch.allclose(single, stacked, atol=1e-5)
    assert few < many / 10
