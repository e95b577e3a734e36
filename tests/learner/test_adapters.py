from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from p2pd.core.errors import UsageError
from p2pd.learner.adapters.leaves import cast_adapters, stored_adapters, visit_adapters
from p2pd.learner.adapters.pinning import count_projections
from p2pd.learner.adapters.records import AdapterRecord, capture, reshard, restore
from p2pd.learner.muon import ShardedMuon
from tests.learner import architectures
from tests.learner.support import bits, mixed_model, randomize_adapters, tokens

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
GATED = ["gate_proj", "up_proj", "down_proj"]
FIRST, SECOND = (f"base_model.model.model.layers.{n}.self_attn.q_proj.lora_A.default.weight" for n in (0, 1))


def leaves_of(layers):
    return sorted(f"base_model.model.{layer}.lora_{half}.default.weight" for layer in layers for half in "AB")


def visited(model, **settings):
    adapted = get_peft_model(model, LoraConfig(r=2, **settings))
    found = dict(visit_adapters(adapted))
    assert {id(leaf) for leaf in found.values()} == {id(p) for p in adapted.parameters() if p.requires_grad}
    return sorted(found)


def tied_model():
    model = mixed_model()
    first, second = (
        block.self_attn.q_proj.lora_A["default"] for block in model.get_base_model().model.layers
    )
    second.weight = first.weight
    return model


def test_one_model_mixes_all_six_kinds_of_projection(device):
    model = mixed_model().to(device)
    kinds = {"dense": 5, "lora": 2, "awq": 2, "awq+lora": 2, "nf4": 2, "nf4+lora": 2}
    assert count_projections(model) == kinds
    model(input_ids=tokens().to(device), labels=tokens().to(device)).loss.backward()
    assert {path for path, p in model.named_parameters() if p.grad is not None} == set(stored_adapters(model))


def test_visiting_attention_feed_forward_and_the_output_head():
    layers = [f"self_attn.{name}" for name in ATTENTION] + [f"mlp.{name}" for name in GATED]
    expected = ["lm_head", *(f"model.layers.{n}.{layer}" for n in (0, 1) for layer in layers)]
    assert visited(architectures.llama(), target_modules=[*ATTENTION, *GATED, "lm_head"]) == leaves_of(
        expected
    )


def test_visiting_an_encoder_decoder():
    attentions = ["encoder.block.0.layer.0.SelfAttention", "decoder.block.0.layer.0.SelfAttention"]
    attentions.append("decoder.block.0.layer.1.EncDecAttention")
    forwards = ["encoder.block.0.layer.1.DenseReluDense", "decoder.block.0.layer.2.DenseReluDense"]
    expected = [f"{part}.{name}" for part in attentions for name in "qkvo"]
    expected += [f"{part}.{name}" for part in forwards for name in ("wi_0", "wi_1", "wo")]
    assert visited(architectures.t5(), target_modules="all-linear") == leaves_of(expected)


def test_visiting_the_router_and_the_shared_and_routed_experts():
    found = visited(
        architectures.experts(),
        target_modules=r".*shared_expert(_gate|\.\w+_proj)",
        target_parameters=["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
    parts = ["gate", "shared_expert_gate", *(f"shared_expert.{name}" for name in GATED)]
    parts += ["experts", "experts.base_layer"]  # PEFT wraps the fused experts once for each parameter
    assert found == leaves_of(f"model.layers.{n}.mlp.{part}" for n in (0, 1) for part in parts)


def test_a_tied_leaf_is_visited_in_each_role_and_stored_once():
    model = tied_model()
    found = dict(visit_adapters(model))
    assert found[FIRST] is found[SECOND]
    assert found.keys() - capture(model, "base").values.keys() == {SECOND}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_casting_changes_adapters_and_their_optimizer_state_only(device, dtype):
    model = tied_model().to(device)
    idle = model.get_parameter(FIRST.replace("lora_A", "lora_B")).requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], eps=1e-3)

    def step():
        model(input_ids=tokens().to(device), labels=tokens().to(device)).loss.backward()
        optimizer.step()

    step()
    before, values = bits(model), capture(model, None).values
    cast_adapters(model, dtype, optimizer)
    leaves = dict(visit_adapters(model))
    assert {path for path, value in bits(model).items() if value != before[path]} <= leaves.keys()
    assert all(torch.equal(leaves[path].cpu(), value.to(dtype)) for path, value in values.items())
    assert leaves[FIRST] is leaves[SECOND]
    assert [leaf for leaf in leaves.values() if not leaf.requires_grad] == [idle]
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {dtype}
    step()
    assert leaves[FIRST].isfinite().all()
    assert not torch.equal(leaves[FIRST].cpu(), values[FIRST].to(dtype))


def test_a_refused_cast_changes_nothing():
    model = mixed_model()
    model.get_parameter(SECOND).data[0, 0] = 1e6
    before = bits(model)
    for arguments, message in (
        ((torch.float64,), "float64"),
        ((torch.int8,), "int8"),
        ((torch.float16,), "too large"),
        ((torch.bfloat16, ShardedMuon(model)), "manifest"),
    ):
        with pytest.raises(UsageError, match=message):
            cast_adapters(model, *arguments)
    assert bits(model) == before


def test_a_record_holds_the_exact_adapters_and_restores_only_them(device, tmp_path):
    model = mixed_model().to(device)
    cast_adapters(model, torch.bfloat16)
    before = bits(model)
    capture(model, "org/base").save(tmp_path / "record")
    record = AdapterRecord.load(tmp_path / "record")
    assert (record.header.base_id, record.header.rank, record.header.world_size) == ("org/base", 0, 1)
    assert {spec.path for spec in record.header.tensors} == before.keys()
    assert {spec.kind for spec in record.header.tensors} == {"float", "int"}
    assert {path: value.dtype for path, value in record.values.items()} == dict.fromkeys(
        stored_adapters(model), torch.bfloat16
    )
    assert bits(randomize_adapters(model, seed=1)) != before
    restore(model, record, "org/base")
    assert bits(model) == before


def test_capturing_needs_adapters_and_nothing_else_trainable():
    thawed = mixed_model()
    thawed.get_base_model().model.norm.requires_grad_()
    for model, message in ((architectures.llama(), "no adapters"), (thawed, r"norm\.weight` is trainable")):
        with pytest.raises(UsageError, match=f"{message}.*needs a full checkpoint"):
            capture(model, None)


def test_a_refused_restore_changes_nothing():
    record = capture(randomize_adapters(mixed_model(), seed=1), "base")
    packed = FIRST.replace("lora_A.default.weight", "base_layer.qweight")
    rescaled, model = mixed_model(), mixed_model()
    rescaled.get_parameter(packed.replace("qweight", "scale_bits")).data[0, 0] += 1
    before = bits(model)

    def with_values(changes):
        return replace(record, values={p: v for p, v in (record.values | changes).items() if v is not None})

    for other, reason in (
        (capture(mixed_model(), "another"), "wrong_base"),
        (capture(rescaled, "base"), "wrong_base"),
        (capture(mixed_model(rank=4), "base"), "wrong_schema"),
        (reshard([record], 2)[0], "wrong_topology"),
        (capture(tied_model(), "base"), "wrong_leaves"),
        (with_values({SECOND: None}), "wrong_leaves"),
        (with_values({"base_model.model.model.norm.weight": torch.ones(64)}), "wrong_leaves"),
        (with_values({packed: model.get_parameter(packed) + 1}), "packed_update"),
        (with_values({SECOND: torch.ones(1, 64)}), "wrong_shape"),
        (with_values({SECOND: torch.full((2, 64), torch.nan)}), "not_finite"),
    ):
        with pytest.raises(UsageError) as refusal:
            restore(model, other, "base")
        assert refusal.value.reason == reason
    assert bits(model) == before


def test_records_reshard_between_any_numbers_of_ranks():
    record = capture(mixed_model(), "base")
    eight = reshard([record], 8)
    assert [len(part.values[FIRST]) for part in eight] == [1, 1, 0, 0, 0, 0, 0, 0]
    (again,) = reshard(reshard(eight[::-1], 3), 1)
    assert again.header == record.header
    assert all(torch.equal(again.values[path], value) for path, value in record.values.items())
    for parts in ([], eight[1:], [eight[0]] * 8):
        with pytest.raises(UsageError, match="one record from each rank"):
            reshard(parts, 2)
    with pytest.raises(UsageError, match="`another`"):
        reshard([*eight[:7], reshard([capture(mixed_model(), "another")], 8)[7]], 1)


def test_a_file_that_is_no_record(tmp_path):
    (tmp_path / "text").write_text("hello")
    save_file({"a": torch.ones(1)}, tmp_path / "plain")
    save_file({"a": torch.ones(1)}, tmp_path / "newer", {"p2pd.adapter_record": '{"version": 2}'})
    for name in ("missing", "text", "plain", "newer"):
        with pytest.raises(UsageError, match="is no adapter record"):
            AdapterRecord.load(tmp_path / name)
