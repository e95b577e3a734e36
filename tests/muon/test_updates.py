import pytest
import torch
from torch import nn

from p2pd.learner.muon import ShardedMuon
from p2pd.learner.muon.updates import orthogonalize
from tests.muon.support import HIDDEN, assert_equal, give_gradients, loss_of, net, run, values

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALVES]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")
def test_matrices_follow_stock_muon_and_the_rest_stock_adamw(device):
    ours, stock, start = net(device), net(device), net(device)
    settings = {"lr": 0.01, "weight_decay": 0.5}
    run(ours, ShardedMuon(ours, **settings), range(5))
    named = dict(stock.named_parameters())
    muon = torch.optim.Muon([named[name] for name in HIDDEN], adjust_lr_fn="match_rms_adamw", **settings)
    adamw = torch.optim.AdamW([named[name] for name in named if name not in HIDDEN], **settings)
    for seed in range(5):
        run(stock, muon, [seed])
        adamw.step()
    for name, parameter in ours.named_parameters():
        moved = (named[name] - start.get_parameter(name)).norm()
        # Stock Muon iterates in bfloat16.
        assert (parameter - named[name]).norm() <= (0.05 if name in HIDDEN else 1e-4) * moved, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (1, 9)])
def test_orthogonalising_keeps_singular_vectors_and_levels_the_values(device, shape, dtype):
    torch.manual_seed(0)
    matrix = torch.randn(shape, device=device)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix, dtype) @ right.T
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25
    assert (core - core.diag().diag()).abs().max() < 0.06


@pytest.mark.parametrize("shape", [(8, 256), (256, 8), (64, 64)])
def test_a_muon_step_is_a_fifth_of_the_learning_rate_for_any_shape(device, shape):
    model = nn.Linear(*shape, bias=False, device=device)
    nn.init.zeros_(model.weight)
    run(model, ShardedMuon(model, lr=1.0, selected=["weight"]), [0])
    assert 0.15 < model.weight.square().mean().sqrt() < 0.25


def test_training_with_a_closure_lowers_the_loss(device):
    model = net(device)
    optimizer = ShardedMuon(model, lr=0.03)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, device)
        loss.backward()
        return loss.item()

    losses = [optimizer.step(closure) for _ in range(40)]
    assert losses[-1] < losses[0] / 10


def test_a_scheduler_sets_the_rate_of_both_groups(device):
    scheduled, fixed = net(device), net(device)
    optimizer = ShardedMuon(scheduled, lr=0.5)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.25)
    run(scheduled, optimizer, [0])
    run(fixed, ShardedMuon(fixed, lr=0.125), [0])
    assert_equal(values(scheduled), values(fixed))


def test_gradients_are_kept_and_a_parameter_without_one_is_skipped(device):
    model = net(device)
    give_gradients(model)
    model.tall.zero_grad()
    before = values(model.tall), model.wide.weight.grad.clone(), model.embed.weight.grad.clone()
    ShardedMuon(model).step()
    assert_equal((values(model.tall), model.wide.weight.grad, model.embed.weight.grad), before)


def test_zero_gradients_move_nothing(device):
    # The gradient of LoRA's A is zero on the first step, because B is.
    model = net(device, torch.float16)
    optimizer = ShardedMuon(model, weight_decay=0)
    give_gradients(model)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_equal(values(model), values(net(device, torch.float16)))


def test_autocast_does_not_reach_the_step(device):
    inside, outside = net(device), net(device)
    with torch.autocast(device, torch.float16):
        run(inside, ShardedMuon(inside), [0])
    run(outside, ShardedMuon(outside), [0])
    assert_equal(values(inside), values(outside))


def test_parameters_sharing_memory_train_like_one_parameter(device):
    aliased, tied = net(device), net(device)
    aliased.head.weight = nn.Parameter(aliased.embed.weight.data)
    for model in (aliased, tied):
        optimizer = ShardedMuon(model, lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model, device).backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(aliased.state_dict(), tied.state_dict())


@pytest.mark.parametrize("gradient_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_masters_take_any_pairing_and_follow_the_float32_run(device, dtype, gradient_dtype):
    model, exact = net(device, dtype), net(device, dtype).float()
    optimizer, reference = ShardedMuon(model, master_weights=True), ShardedMuon(exact)
    for seed in range(4):
        run(model, optimizer, [seed], gradient_dtype)
        for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
            theirs.grad = None if ours.grad is None else ours.grad.float()
        reference.step()
    assert_equal(values(model), [value.to(dtype) for value in values(exact)])
    assert ("master" in optimizer.state[model.tall.weight]) == (dtype in HALVES)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_equal_dtypes_need_no_masters(device, dtype):
    model, exact = net(device, dtype), net(device)
    run(model, ShardedMuon(model, lr=0.1), range(2))
    run(exact, ShardedMuon(exact, lr=0.1), range(2))
    torch.testing.assert_close(
        [value.float() for value in values(model)], values(exact), rtol=0.02, atol=0.02
    )


@pytest.mark.parametrize("master_weights", [False, True])
def test_only_masters_add_up_steps_too_small_for_the_parameter(device, master_weights):
    model = nn.Linear(4, 4, bias=False, device=device, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    run(model, ShardedMuon(model, lr=1e-3, selected=["weight"], master_weights=master_weights), [0] * 30)
    assert bool((model.weight != 1).any()) == master_weights


@pytest.mark.parametrize("dtype", HALVES)
def test_masters_follow_overwritten_values_and_keep_the_others(device, dtype):
    model = net(device, dtype)
    optimizer = ShardedMuon(model, master_weights=True)
    run(model, optimizer, range(2))
    expected = {}
    for parameter, state in optimizer.state.items():
        # Through `.data`, so that the version counter gives nothing away.
        parameter.data[0] = 7
        expected[parameter] = state["master"].clone()
        expected[parameter][0] = 7
    adopted = values(model)
    for group in optimizer.param_groups:
        group["lr"] = 0
    run(model, optimizer, [2])
    assert_equal(values(model), adopted)
    assert_equal([state["master"] for state in optimizer.state.values()], list(expected.values()))


def test_clearing_the_state_equals_a_new_optimizer(device):
    cleared, fresh = net(device, torch.bfloat16), net(device, torch.bfloat16)
    optimizer = ShardedMuon(cleared, lr=0.01, master_weights=True)
    run(cleared, optimizer, range(2))
    optimizer.state.clear()
    fresh.load_state_dict(cleared.state_dict())
    run(cleared, optimizer, range(2, 4))
    run(fresh, ShardedMuon(fresh, lr=0.01, master_weights=True), range(2, 4))
    assert_equal(values(cleared), values(fresh))
