import pytest
import torch
from torch import nn

from p2pd.learner.muon import ShardedMuon
from tests.muon.support import assert_equal, give_gradients, net, refused, run, untouched, values


@pytest.mark.parametrize(
    ("reason", "naming", "options"),
    [
        ("selected_unknown", "nowhere.weight", {"selected": ["up.weight", "nowhere.weight"]}),
        ("selected_unknown", "Parameter", {"selected": [nn.Parameter(torch.zeros(2, 2))]}),
        ("selected_frozen", "frozen.weight", {"selected": ["frozen.weight"]}),
        ("selected_not_matrix", "tall.bias", {"selected": ["tall.bias"]}),
        ("bad_setting", "lr", {"lr": -1}),
        ("bad_setting", "lr", {"lr": float("nan")}),
        ("bad_setting", "weight_decay", {"weight_decay": "0.1"}),
        ("bad_setting", "momentum", {"momentum": 1}),
        ("bad_setting", "betas", {"betas": 0.9}),
        ("bad_setting", "betas[1]", {"betas": (0.9, 1.0)}),
        ("bad_setting", "eps", {"eps": 0}),
    ],
)
def test_bad_arguments(device, reason, naming, options):
    model = net(device)
    with refused(reason, naming):
        ShardedMuon(model, **options)
    assert_equal(values(model), values(net(device)))


def add(make, requires_grad=True):
    """Give the model one more parameter, made from its 10 by 10 frozen matrix."""
    return lambda model: model.register_parameter(
        "extra", nn.Parameter(make(model.frozen.weight.data), requires_grad)
    )


@pytest.mark.parametrize(
    ("reason", "naming", "spoil"),
    [
        ("tied_shape", "extra and frozen.weight", add(lambda data: data.view(4, 25), False)),
        ("tied_shape", "strides", add(lambda data: data.T, False)),
        ("tied_dtype", "extra and frozen.weight", add(lambda data: data.view(torch.int32), False)),
        ("tied_trainability", "extra and frozen.weight", add(lambda data: data)),
        ("too_many_dimensions", "extra has 9", add(lambda data: data.new_zeros([1] * 9))),
        ("unsupported_layout", "extra", add(lambda data: data.to_sparse())),
        ("parameter_dtype", "complex64", add(lambda data: data.to(torch.complex64))),
        ("nothing_to_train", "no trainable", lambda model: model.requires_grad_(False)),
    ],
)
def test_bad_models(device, reason, naming, spoil):
    model = net(device)
    spoil(model)
    with refused(reason, naming):
        ShardedMuon(model)


def test_scalars_eight_dimensions_and_neighbours_in_one_buffer_are_fine(device):
    buffer = torch.zeros(8, device=device)
    model = nn.ParameterList([buffer[0], buffer[1:3].view(2, *[1] * 7), buffer[3:]])
    run(model, ShardedMuon(model), [0])
    assert buffer.count_nonzero() == 8


def test_masters_refuse_float64(device):
    with refused("parameter_dtype", "float64"):
        ShardedMuon(net(device, torch.float64), master_weights=True)


def test_the_model_is_the_only_source_of_parameters(device):
    model = net(device)
    with refused("not_a_model", "generator"):
        ShardedMuon(model.parameters())
    optimizer = ShardedMuon(model)
    with untouched(model, optimizer), refused("groups_fixed"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(2))]})


class Unchecked(nn.Parameter):
    """Takes any gradient, where torch would refuse most wrong ones on assignment."""

    grad = None


def gradient(change):
    """Spoil the gradient that is applied last."""

    def spoil(model):
        bias = model.tall.bias
        bias.__class__ = Unchecked
        bias.grad = change(torch.ones_like(bias))

    return spoil


def replace(layer):
    layer.weight = nn.Parameter(layer.weight.detach().clone())


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize(
    ("reason", "naming", "spoil"),
    [
        ("model_changed", "extra is new", add(torch.clone)),
        ("model_changed", "up.weight is missing", lambda m: delattr(m, "up")),
        ("model_changed", "up.weight has shape", lambda m: setattr(m.up.weight, "data", m.up.weight.data.T)),
        ("model_changed", "up.weight has dtype", lambda m: m.up.float()),
        ("model_changed", "up.weight has trainable", lambda m: m.up.requires_grad_(False)),
        ("model_changed", "frozen.weight has trainable", lambda m: m.frozen.requires_grad_(True)),
        ("model_changed", "embed.weight has tied", lambda m: replace(m.head)),
        ("model_changed", "up.weight is another Parameter", lambda m: replace(m.up)),
        ("gradient_shape", "tall.bias has shape (1,)", gradient(lambda g: g[:1].clone())),
        ("gradient_dtype", "tall.bias is float64", gradient(lambda g: g.double())),
        ("gradient_device", "tall.bias has device meta", gradient(lambda g: g.to("meta"))),
        ("gradient_sparse", "tall.bias", gradient(lambda g: g.to_sparse())),
        (
            "gradient_orphaned",
            "frozen.weight",
            lambda m: setattr(m.frozen.weight, "grad", torch.ones_like(m.frozen.weight)),
        ),
    ],
)
def test_a_refused_step_changes_nothing(device, reason, naming, spoil, master_weights, steps):
    model = net(device, torch.bfloat16)
    optimizer = ShardedMuon(model, lr=0.1, master_weights=master_weights)
    run(model, optimizer, range(steps))
    give_gradients(model)
    spoil(model)
    with untouched(model, optimizer), refused(reason, naming):
        optimizer.step()


DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize(("dtype", "gradient_dtype"), [(a, b) for a in DTYPES for b in DTYPES if a != b])
def test_without_masters_the_dtypes_must_be_equal(device, dtype, gradient_dtype):
    model = net(device, dtype)
    optimizer = ShardedMuon(model)
    with untouched(model, optimizer), refused("gradient_dtype"):
        run(model, optimizer, [0], gradient_dtype)


def test_a_changed_model_refuses_a_restore_too(device):
    model = net(device)
    optimizer = ShardedMuon(model)
    model.half()
    with refused("model_changed", "dtype"):
        optimizer.load_state_dict(optimizer.state_dict())
