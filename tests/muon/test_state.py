import pytest
import torch
from torch import nn

from p2pd.learner.muon import ShardedMuon
from p2pd.learner.muon.manifest import MuonManifest
from tests.muon.support import assert_equal, net, refused, run, through_file, untouched, values


def trained(device, steps, dtype=torch.bfloat16, lr=0.01):
    model = net(device, dtype)
    optimizer = ShardedMuon(model, lr=lr, master_weights=True)
    run(model, optimizer, range(steps))
    return model, optimizer


def test_the_manifest_lists_every_parameter_once_and_sorted(device):
    model = net(device)
    model.up.half()
    model.packed = nn.Parameter(torch.zeros(3, dtype=torch.int32), requires_grad=False)
    optimizer = ShardedMuon(model)
    manifest = MuonManifest.model_validate(through_file(optimizer.state_dict())["manifest"])
    assert manifest == optimizer.manifest == MuonManifest.decode(manifest.encode())
    assert manifest.version == 1
    assert [(e.id, e.shape, e.selected, e.dtype, e.trainable, e.tied) for e in manifest.parameters] == [
        ("down.bias", (1,), False, "float32", True, ()),
        ("down.weight", (1, 10), True, "float32", True, ()),
        ("embed.weight", (11, 10), False, "float32", True, ("head.weight",)),
        ("frozen.weight", (10, 10), False, "float32", False, ()),
        ("packed", (3,), False, "int32", False, ()),
        ("tall.bias", (67,), False, "float32", True, ()),
        ("tall.weight", (67, 10), True, "float32", True, ()),
        ("up.weight", (10, 1), True, "float16", True, ()),
        ("wide.weight", (10, 67), True, "float32", True, ()),
    ]


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_restored_run_continues_bit_for_bit(device, dtype, steps):
    model, optimizer = trained(device, steps, dtype)
    resumed, restored = trained(device, 1, dtype, lr=0.5)
    restored.load_state_dict(through_file(optimizer.state_dict()))
    resumed.load_state_dict(model.state_dict())
    run(model, optimizer, range(3, 6))
    run(resumed, restored, range(3, 6))
    assert_equal(values(resumed), values(model))
    assert_equal(restored.state_dict()["state"], optimizer.state_dict()["state"])


def test_restoring_copies_masters_in_float32(device):
    model, optimizer = trained(device, 2)
    resumed, restored = trained(device, 0)
    restored.load_state_dict(optimizer.state_dict())
    original, copy = optimizer.state[model.up.weight]["master"], restored.state[resumed.up.weight]["master"]
    assert copy.dtype == torch.float32
    assert_equal(copy, original)
    assert copy.data_ptr() != original.data_ptr()


def test_old_masters_do_not_undo_a_head_adopted_since_they_were_saved(device):
    _, old = trained(device, 2)
    model, optimizer = trained(device, 0)
    nn.init.constant_(model.tall.weight, 2)
    optimizer.load_state_dict(old.state_dict())
    run(model, optimizer, [2])
    assert (model.tall.weight - 2).abs().max() < 0.05


def test_an_entry_that_was_only_read_is_restored_as_no_state(device):
    model, optimizer = trained(device, 0)
    assert optimizer.state[model.up.weight] == {}
    optimizer.load_state_dict(optimizer.state_dict())
    assert not optimizer.state


def edit_entry(**changes):
    return lambda state: state["manifest"]["parameters"][1].update(changes)


def edit_entries(change):
    return lambda state: state["manifest"].update(parameters=change(state["manifest"]["parameters"]))


def edit_last(**changes):
    return lambda state: state["state"][max(state["state"])].update(changes)


DAMAGE = [
    ("manifest_version", "version 2", lambda state: state["manifest"].update(version=2)),
    ("manifest_mismatch", "down.weight has shape (1, 10) in place of (2, 5)", edit_entry(shape=(2, 5))),
    ("manifest_mismatch", "down.weight has dtype", edit_entry(dtype="float16")),
    ("manifest_mismatch", "down.weight has selected", edit_entry(selected=False)),
    ("manifest_mismatch", "down.other is missing", edit_entry(id="down.other")),
    ("manifest_mismatch", "down.bias is new", edit_entries(lambda entries: entries[1:])),
    ("state_master_weights", "False", lambda state: state.update(master_weights=False)),
    ("state_topology", "up.weight", lambda state: state["shards"].pop("up.weight")),
    ("state_malformed", "no manifest", lambda state: state.pop("manifest")),
    ("state_malformed", "sorted", edit_entries(lambda entries: entries[::-1])),
    ("state_malformed", "once", edit_entries(lambda entries: entries + entries[-1:])),
    ("state_malformed", "colour", edit_entry(colour="red")),
    ("state_malformed", "shards", lambda state: state.pop("shards")),
    ("state_malformed", "groups", lambda state: state["param_groups"].pop()),
    ("state_malformed", "entry 99", lambda state: state["state"].update({99: {"step": 1}})),
    ("state_malformed", "exactly", edit_last(extra=1)),
    ("state_malformed", "step -1", edit_last(step=-1)),
    ("state_malformed", "master of tall.bias", edit_last(master=torch.zeros(66))),
    ("state_malformed", "master of tall.bias", edit_last(master=torch.zeros(67).bfloat16())),
    ("bad_setting", "lr", lambda state: state["param_groups"][1].pop("lr")),
]


@pytest.mark.parametrize(("reason", "naming", "damage"), DAMAGE)
def test_a_bad_state_is_refused_whole(device, reason, naming, damage):
    state = through_file(trained(device, 2, lr=0.5)[1].state_dict())
    damage(state)
    model, optimizer = trained(device, 1)
    with untouched(model, optimizer), refused(reason, naming):
        optimizer.load_state_dict(state)
