"""What a cut whitens, and what whitening does."""

from collections import OrderedDict

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from p2pd.learner import whitening
from p2pd.learner.hidden_matrices import hidden_matrices
from p2pd.learner.model_state import describe
from p2pd.learner.ranks import Ranks
from p2pd.learner.replica import Replica
from p2pd.learner.whitening import whiten
from tests.learner import architectures


def skewed(rows, columns, seed=0):
    """A matrix whose singular values fall from 1 to 1/30."""
    noise = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    left, values, right = torch.linalg.svd(noise, full_matrices=False)
    return left * torch.logspace(0, -1.5, len(values)) @ right


def spread(matrix):
    values = torch.linalg.svdvals(matrix.double())
    return float(values[0] / values[-1])


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def _each_dtype(request, monkeypatch):
    monkeypatch.setattr(whitening, "_fast_dtype", lambda _: request.param)


@pytest.mark.usefixtures("_each_dtype")
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (16, 16)])
def test_singular_values_become_alike_at_the_scale_that_fits(shape, scale):
    matrix = skewed(*shape)
    result = whiten(matrix[None] * scale)[0] / scale
    assert spread(result) < 2
    assert float((result * matrix).sum()) == pytest.approx(float(result.square().sum()), rel=1e-3)


@pytest.mark.usefixtures("_each_dtype")
def test_degenerate_matrices_stay_finite_and_do_not_touch_their_neighbours():
    rank_one = torch.outer(torch.arange(1.0, 9), torch.linspace(-1, 1, 12))
    largest = torch.finfo().max * skewed(8, 12).sign()
    results = whiten(torch.stack([torch.zeros(8, 12), rank_one, rank_one * 1e-44, largest]))
    assert results.isfinite().all()
    assert not results[0].any()
    assert torch.cosine_similarity(results[1].flatten(), rank_one.flatten(), dim=0) > 0.7


def test_a_large_matrix_is_whitened_in_strips(monkeypatch):
    monkeypatch.setattr(whitening, "STRIP_ROWS", 8)
    matrix = skewed(20, 30)
    apart = torch.cat([whiten(strip[None])[0] for strip in matrix.split(7)])
    torch.testing.assert_close(whiten(matrix[None])[0], apart, atol=0.02, rtol=0)


def test_batches_are_bounded_and_of_one_shape():
    stacks = {f"large{n}": (1, 1024, 2048) for n in range(3)} | {"a": (1, 8, 64), "b": (1, 8, 64)}
    found = whitening.batches(stacks, dict.fromkeys(stacks, torch.empty(0)))
    assert found == [["large0", "large1"], ["large2"], ["a", "b"]]


def cut(model, changes, file, whitens):
    specs = [spec for spec in describe(model) if spec.role != "frozen"]
    replica = Replica(model, specs, Ranks(), whitens)
    replica.load({spec.path: torch.zeros(spec.shape) for spec in specs})
    model.load_state_dict(changes, strict=False)
    replica.write_delta(file)
    return load_file(file)


def test_a_cut_whitens_each_hidden_matrix_and_nothing_else_whatever_the_loops_modes(tmp_path):
    model = nn.Sequential(
        nn.Embedding(9, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 3)
    )
    changes = {f"{n}.weight": skewed(*model[n].weight.shape, seed=n) * (n + 1) for n in (0, 1, 3, 4)}
    changes |= {"1.bias": torch.arange(8.0), "2.running_mean": torch.arange(8.0)}
    plain = cut(model, changes, tmp_path / "plain", whitens=False)
    whitened = cut(model, changes, tmp_path / "whitened", whitens=True)
    assert {path for path in plain if not plain[path].equal(whitened[path])} == {"1.weight", "3.weight"}
    for path in ("1.weight", "3.weight"):
        torch.testing.assert_close(whitened[path], whiten(changes[path][None])[0], atol=0.02, rtol=0)
    with torch.autocast("cpu"), torch.inference_mode():
        torch.testing.assert_close(cut(model, changes, tmp_path / "cast", True), whitened, atol=0, rtol=0)


def left_out(model):
    hidden = hidden_matrices(model)
    return {path for path, p in model.named_parameters() if p.requires_grad and p.ndim > 1} - hidden.keys()


def classifier():
    config = transformers.RobertaConfig(**architectures.LLAMA, num_labels=3)
    return transformers.RobertaForSequenceClassification(config)


def test_names_do_not_mislead():
    layers = OrderedDict(table=nn.Embedding(9, 8), head=nn.Linear(8, 8), embed=nn.Linear(8, 8))
    model = nn.Sequential(layers | {"last": nn.Linear(8, 2)})
    assert left_out(model) == {"table.weight", "last.weight"}


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_that_is_defined_first_is_found(tied):
    model = nn.Sequential(nn.Linear(8, 9), nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    if tied:
        model[0].weight = model[1].weight
    assert hidden_matrices(model).keys() == {"2.weight"}


def test_each_kind_of_layer_is_seen_as_its_matrices():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.Conv1d(8, 8, 3, groups=2),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.MultiheadAttention(8, 2),
        nn.GRU(8, 4),
        nn.ParameterDict({"places": torch.ones(1, 5, 8), "table": torch.ones(5, 8)}),
        nn.Conv2d(8, 2, 1),
    )
    assert hidden_matrices(model) == {
        "0.weight": (1, 8, 27),
        "1.weight": (2, 4, 12),
        "3.in_proj_weight": (1, 24, 8),
        "3.out_proj.weight": (1, 8, 8),
        "4.weight_ih_l0": (1, 12, 8),
        "4.weight_hh_l0": (1, 12, 4),
    }


@pytest.mark.parametrize(
    ("build", "outer"),
    [
        (architectures.llama, {"embed_tokens"}),
        (architectures.gpt2, {"wte", "wpe"}),
        (architectures.t5, {"shared", "relative_attention_bias"}),
        (architectures.experts, {"embed_tokens", "lm_head", "gate", "shared_expert_gate"}),
        (classifier, {"word_embeddings", "position_embeddings", "token_type_embeddings", "out_proj"}),
    ],
)
def test_in_hugging_face_models_all_but_embeddings_and_heads_are_hidden(build, outer):
    assert {path.split(".")[-2] for path in left_out(build())} == outer


def test_a_backbone_in_a_plain_module_has_that_modules_head():
    model = nn.Sequential(architectures.llama().model, nn.Linear(64, 64), nn.Linear(64, 2))
    assert left_out(model) == {"0.embed_tokens.weight", "2.weight"}


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about adapters on embeddings
@pytest.mark.parametrize(
    ("build", "targets", "saved"),
    [
        (architectures.llama, ["down_proj", "lm_head", "embed_tokens"], None),
        (architectures.llama, ["down_proj"], ["lm_head", "embed_tokens"]),
        (classifier, ["query"], ["classifier"]),
        (
            lambda: nn.Sequential(OrderedDict(query=nn.Linear(8, 8), out=nn.Linear(8, 2))),
            ["query", "out"],
            None,
        ),
    ],
)
def test_adapters_are_hidden_unless_they_adapt_an_embedding_or_a_head(build, targets, saved):
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules=targets, modules_to_save=saved))
    inner = {path for path in model.state_dict() if f".{targets[0]}.lora_" in path}
    assert hidden_matrices(model).keys() == inner
    assert left_out(model)
