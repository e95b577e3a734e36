"""Checks that all ranks run together: `python -m tests.muon.scenarios RANKS DEVICE FOLDER [NAME...]`."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # Optimizers import it on first use; here that happens once, before the fork.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from p2pd.learner.muon import ShardedMuon, shards, updates
from tests.muon.support import (
    HIDDEN,
    MIXES_DTYPES,
    assert_equal,
    give_gradients,
    like,
    loss_of,
    net,
    refused,
    run,
    through_file,
    untouched,
    values,
)

SCENARIOS = {}


def scenario(check):
    SCENARIOS[check.__name__] = check
    return check


def shard(model, mesh, **options):
    fully_shard(model.tall, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def assert_matches_one_rank(make, wrap, gradient_dtype=None, **options):
    alone, shared = make(), wrap(make())
    optimizers = [ShardedMuon(model, lr=0.02, weight_decay=0.1, **options) for model in (alone, shared)]
    assert optimizers[0].manifest == optimizers[1].manifest
    run(alone, optimizers[0], range(4), gradient_dtype)
    run(shared, optimizers[1], range(4), gradient_dtype)
    assert_equal(values(shared), values(alone))
    assert not torch.equal(values(alone)[1], values(make())[1])


@scenario
def uneven_and_empty_shards_match_one_rank_exactly(mesh, device):
    model = shard(net(device), mesh)
    if is_last():
        assert model.down.weight.to_local().numel() == 0
        assert 0 < len(model.tall.weight.to_local()) < 67 / mesh.size()
    assert_matches_one_rank(lambda: net(device), lambda model: shard(model, mesh))


@scenario
def every_precision_matches_one_rank_exactly(mesh, device):
    for dtype, gradient_dtype, master_weights in [
        (torch.bfloat16, torch.bfloat16, False),
        (torch.bfloat16, torch.float32, True),
        (torch.float16, torch.bfloat16, True),
        (torch.float64, torch.float64, False),
    ]:
        if dtype != gradient_dtype and not MIXES_DTYPES:
            continue
        assert_matches_one_rank(
            lambda dtype=dtype: net(device, dtype),
            lambda model: shard(model, mesh),
            gradient_dtype,
            master_weights=master_weights,
        )


@scenario
def large_matrices_in_several_batches_match_one_rank_exactly(mesh, device):
    def make():
        torch.manual_seed(0)
        sizes = [(131, 257), (257, 131), (8, 577), (577, 8), (129, 129), (130, 131), (257, 99)]
        return nn.Sequential(*(nn.Linear(*size) for size in sizes)).to(device)

    with (
        mock.patch.object(shards, "BATCH_VALUES", 5000),
        mock.patch.object(shards, "map_whole", wraps=shards.map_whole) as batch,
    ):
        assert_matches_one_rank(make, lambda model: fully_shard(model, mesh=mesh))
    assert batch.call_count >= 2 * 4


@scenario
def columns_replicas_and_plain_parameters_mix(mesh, device):
    def make():
        model = net(device)
        model.up.double()
        return model

    def place(model):
        for layer, cut in [(model.tall, Shard(1)), (model.up, Shard(1)), (model.wide, Replicate())]:
            layer.weight = nn.Parameter(distribute_tensor(layer.weight.data, mesh, [cut]))
        return model

    assert_matches_one_rank(make, place)


@scenario
def hybrid_sharding_matches_one_rank_exactly(mesh, device):
    replicas = 2 if mesh.size() % 2 == 0 else 1
    grid = init_device_mesh(device, (replicas, mesh.size() // replicas), mesh_dim_names=("copy", "shard"))
    assert_matches_one_rank(lambda: net(device), lambda model: shard(model, grid))
    assert_one_fault_stops_all(shard(net(device), grid))


@scenario
def ddp_matches_one_rank_exactly(mesh, device):
    assert_matches_one_rank(lambda: net(device), DistributedDataParallel)
    optimizer = ShardedMuon(DistributedDataParallel(net(device)), selected=["module.up.weight"])
    assert [entry.id for entry in optimizer.manifest.parameters if entry.selected] == ["up.weight"]


@scenario
def each_matrix_is_orthogonalised_once_in_three_collectives(mesh, device):
    model = shard(net(device), mesh)
    optimizer = ShardedMuon(model)
    give_gradients(model)
    with (
        mock.patch.object(updates, "orthogonalize", wraps=updates.orthogonalize) as orthogonalize,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as vote,
    ):
        optimizer.step()
    assert (vote.call_count, exchange.call_count) == (1, 2)
    counts = [None] * mesh.size()
    dist.all_gather_object(counts, orthogonalize.call_count)
    assert sum(counts) == len(HIDDEN) and min(counts) >= 1


@scenario
def real_training_learns_with_evaluation_before_each_step(mesh, device):
    for options in [
        {},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    ]:
        model = shard(net(device), mesh, **options)
        optimizer = ShardedMuon(model, lr=0.05)
        losses = []
        for _ in range(8):
            loss_of(model, device).backward()
            with torch.no_grad():
                losses.append(loss_of(model, device).item())
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < 0.7 * losses[0], losses


@scenario
def sharded_masters_follow_an_adopted_head(mesh, device):
    results = []
    for model in (net(device, torch.bfloat16), shard(net(device, torch.bfloat16), mesh)):
        optimizer = ShardedMuon(model, lr=0.01, master_weights=True)
        run(model, optimizer, range(2))
        for parameter in model.parameters():
            parameter.detach().copy_(like(parameter, torch.full(parameter.shape, 0.5)))
        run(model, optimizer, [2])
        results.append(values(model))
    assert_equal(*results)
    assert all((value - 0.5).abs().max() < 0.03 for value in results[1])


@scenario
def each_rank_saves_its_share_and_resumes_exactly(mesh, device):
    model, resumed = (shard(net(device, torch.bfloat16), mesh) for _ in range(2))
    optimizer, restored = (ShardedMuon(each, master_weights=True) for each in (model, resumed))
    run(model, optimizer, range(2))
    assert optimizer.state[model.tall.weight]["master"].shape == model.tall.weight.to_local().shape
    resumed.load_state_dict(model.state_dict())
    restored.load_state_dict(through_file(optimizer.state_dict()))
    run(model, optimizer, range(2, 4))
    run(resumed, restored, range(2, 4))
    assert_equal(values(resumed), values(model))
    assert_equal(restored.state_dict()["state"], optimizer.state_dict()["state"])


@scenario
def a_wrong_state_on_one_rank_is_loaded_on_none(mesh, device):
    model = shard(net(device), mesh)
    optimizer = ShardedMuon(model)
    states = []
    for seed in range(3):
        run(model, optimizer, [seed])
        states.append(through_file(optimizer.state_dict()))
    by_rank = [None] * mesh.size()
    dist.all_gather_object(by_rank, states[1])
    for reason, naming, wrong in [
        ("state_topology", "saved as shard 0", by_rank[0]),
        ("state_topology", "saved as whole", ShardedMuon(net(device)).state_dict()),
        ("state_malformed", "no manifest", None),
        ("ranks_disagree", "step", states[0]),
    ]:
        with untouched(model, optimizer), refused(reason, naming):
            optimizer.load_state_dict(wrong if is_last() else states[1])


def assert_one_fault_stops_all(model):
    optimizer = ShardedMuon(model)
    run(model, optimizer, [0])
    group, rate = optimizer.param_groups[0], optimizer.defaults["lr"]
    if is_last():
        group["lr"] = -1.0
    with untouched(model, optimizer), refused("bad_setting", f"On rank {dist.get_world_size() - 1}"):
        optimizer.step()
    group["lr"] = rate
    run(model, optimizer, [1])
    assert {state["step"] for state in optimizer.state.values()} == {2}


@scenario
def a_fault_on_one_rank_is_raised_on_all(mesh, device):
    assert_one_fault_stops_all(shard(net(device), mesh))
    assert_one_fault_stops_all(DistributedDataParallel(net(device)))

    def replicate(model, optimizer):
        model.up.weight.grad = DTensor.from_local(torch.ones(10, 1, device=device), mesh, [Replicate()])

    for reason, naming, spoil in [
        ("model_changed", "up.weight", lambda model, _: model.up.requires_grad_(False)),
        ("gradient_layout", "up.weight", replicate),
        ("ranks_disagree", "gradients", lambda model, _: model.up.zero_grad()),
        ("ranks_disagree", "learning rate", lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5)),
    ]:
        model = shard(net(device), mesh)
        optimizer = ShardedMuon(model)
        run(model, optimizer, [0])
        if is_last():
            spoil(model, optimizer)
        with untouched(model, optimizer), refused(reason, naming):
            optimizer.step()


@scenario
def a_bad_selection_on_one_rank_is_raised_on_all(mesh, device):
    model = shard(net(device), mesh)
    for reason, selected in [("selected_unknown", ["nowhere"]), ("ranks_disagree", ["up.weight"])]:
        with refused(reason):
            ShardedMuon(model, selected=selected if is_last() else None)


@scenario
def unsupported_layouts_are_refused(mesh, device):
    grid = init_device_mesh(device, (1, mesh.size()))
    piece = torch.zeros(2, 6, device=device)
    # Only the last rank's shard is not the one that torch.chunk would cut.
    ragged = torch.zeros(3, 6, device=device) if is_last() else piece
    for naming, tensors in [
        ("Partial", [DTensor.from_local(piece, mesh, [Partial()])]),
        ("Shard(dim=1)", [DTensor.from_local(piece, grid, [Shard(0), Shard(1)])]),
        ("another device mesh", [DTensor.from_local(piece, mesh), DTensor.from_local(piece, grid)]),
        ("(3, 6)", [DTensor.from_local(ragged, mesh, [Shard(0)], shape=(2 * mesh.size(), 6), stride=(6, 1))]),
    ]:
        with refused("unsupported_layout", naming):
            ShardedMuon(nn.ParameterList(tensors))


@scenario
def sharding_after_the_optimizer_was_made_is_refused(mesh, device):
    model = net(device)
    optimizer = ShardedMuon(model)
    shard(model, mesh)
    with untouched(model, optimizer), refused("model_changed"):
        run(model, optimizer, [0])


def run_rank(rank, size, device, folder, names):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=60),
    )
    updates.STACKING_DEVICES = ()  # a GPU rounds a matrix's products differently in each size of stack
    mesh = init_device_mesh(device, (size,))
    outcomes = {}
    for name in names:
        try:
            SCENARIOS[name](mesh, device)
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise
        else:
            outcomes[name] = "passed"
        finally:
            (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    size, device, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    arguments = size, device, folder, sys.argv[4:] or list(SCENARIOS)
    # Forking imports torch once for all ranks. When one fails, the others are ended.
    torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="fork")
