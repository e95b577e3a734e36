"""The built-in learner's parts, in one process."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from p2pd.core.errors import P2pdError, UsageError
from p2pd.learner.builtin.resume import MAX_ROUNDS_BEHIND, Bookmark
from p2pd.learner.builtin.tiny import tiny_model
from p2pd.learner.ranks import Ranks
from tests.learner import architectures
from tests.learner.rank_scenarios import gathered, new_trainer
from tests.learner.support import (
    TRAIN,
    batches_of,
    bits,
    configure,
    edit,
    first_model,
    mixed_model,
    saved,
    tokens,
)
from tests.learner.watched import plain_environment
from tests.texts import write_text

CPU = torch.device("cpu")
NORM = "model.norm.weight"


def first_moments(trainer):
    """After one step, a tenth of the gradient that AdamW was given."""
    return torch.cat([state["exp_avg"].flatten() for state in trainer.optimizer.state.values()])


def gradient(device, batches, **settings):
    trainer = new_trainer(mixed_model(), device, **{"max_grad_norm": 0.0} | settings)
    trainer.step(batches)
    return 10 * first_moments(trainer)


def test_accumulation_checkpointing_and_bf16_keep_the_gradient(device):
    batch = tokens(4)
    plain = gradient(device, [batch])
    assert torch.allclose(gradient(device, batch.split(2)), plain, atol=1e-6)
    assert torch.allclose(gradient(device, [batch], gradient_checkpointing=True), plain, atol=1e-6)
    rounded = gradient(device, [batch], precision="bf16")
    assert rounded.dtype == torch.float32
    assert 1e-4 < (rounded - plain).norm() / plain.norm() < 0.05


def test_checkpointing_keeps_fewer_activations(device):
    def kept_bytes(**settings):
        trainer, sizes = new_trainer(mixed_model(), device, **settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            trainer.step([tokens(4, 64)])
        return sum(sizes)

    assert kept_bytes(gradient_checkpointing=True) < kept_bytes() / 2


def test_clipping_bounds_the_norm(device):
    assert gradient(device, [tokens()]).norm() > 0.02
    assert float(gradient(device, [tokens()], max_grad_norm=0.01).norm()) == pytest.approx(0.01, rel=1e-3)


def test_the_rate_warms_up_again_after_a_reset():
    trainer, rates = new_trainer(tiny_model(), CPU, warmup_steps=2, learning_rate=0.01), []
    for step in range(5):
        if step == 3:
            trainer.optimizer.state.clear()
        trainer.step([tokens()])
        rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert rates == [0.005, 0.01, 0.01, 0.005, 0.01]


def test_a_non_finite_gradient_is_skipped_but_not_for_ever(device):
    trainer = new_trainer(tiny_model(), device)
    before, trainer.reads_late = bits(trainer.model), False  # or it would count one step behind
    trainer.model.get_parameter(NORM).register_hook(lambda gradient: gradient * torch.inf)
    assert [trainer.step([tokens()]) for _ in range(19)] == [None] * 19
    assert (bits(trainer.model), dict(trainer.optimizer.state)) == (before, {})
    with pytest.raises(P2pdError, match="20 steps in a row"):
        trainer.step([tokens()])


def test_a_restart_keeps_only_what_is_still_valid(tmp_path):
    data = write_text(tmp_path / "a.txt")

    def start(ranks, genesis="0", **settings):
        trainer, batches = new_trainer(tiny_model(), CPU, **settings), batches_of(data)
        return trainer, batches, Bookmark(tmp_path, genesis * 64, ranks, trainer, batches)

    def kept(ranks, epoch=0, round_=1, **changes):
        trainer, batches, bookmark = start(ranks, **changes)
        bookmark.restore(epoch, round_)
        return bool(trainer.optimizer.state), batches.resumed

    with closing(Ranks()) as ranks:
        assert kept(ranks) == (False, False)
        trainer, batches, bookmark = start(ranks)
        trainer.step([batches.take(2)])
        bookmark.save(epoch=0, round_=1)
        assert kept(ranks) == (True, True)
        assert kept(ranks, epoch=1) == (False, True)
        assert kept(ranks, round_=2 + MAX_ROUNDS_BEHIND) == (False, True)
        assert kept(ranks, optimizer="muon") == (False, True)
        assert kept(ranks, genesis="1") == (False, False)
        write_text(tmp_path / "a.txt", 1)
        assert kept(ranks) == (True, False)
        file = tmp_path / "rank-0.pt"
        for content in (file.read_bytes()[:1000], b"", b"not a record"):
            file.write_bytes(content)
            assert kept(ranks) == (False, False)


def test_reading_ahead_gives_the_same_steps_and_a_restart_skips_none(tmp_path):
    data = write_text(tmp_path / "a.txt")
    plain, ahead, restarted = (batches_of(data) for _ in range(3))
    for _ in range(40):
        assert torch.equal(torch.cat(ahead.take_step(2, 3, ahead=True)), torch.cat(plain.take_step(2, 3)))
    ahead._ahead[1].result()
    restarted.seek(ahead.position)
    assert torch.equal(restarted.take(2), plain.take(2))


def test_a_base_of_the_other_16_bit_type_leaves_no_pass_in_float32(device):
    model = get_peft_model(architectures.llama().half(), LoraConfig(target_modules="all-linear"))
    trainer, seen = new_trainer(model, device, precision="bf16"), set()
    for block in model.get_decoder().layers:
        block.mlp.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    trainer.step([tokens()])
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize("was_reset", [False, True])
def test_an_optimizer_that_was_saved_unfused_goes_on_fused(tmp_path, was_reset):
    """As release 0.1.0 saved it."""
    data, trainers = write_text(tmp_path / "a.txt"), [new_trainer(tiny_model(), CPU) for _ in range(2)]
    old, new = trainers
    old.optimizer = torch.optim.AdamW(old.model.parameters(), betas=old.optimizer.defaults["betas"])
    old.step([tokens()])
    if was_reset:
        old.optimizer.state.clear()
    with closing(Ranks()) as ranks:
        Bookmark(tmp_path, "0" * 64, ranks, old, batches_of(data)).save(epoch=0, round_=1)
        Bookmark(tmp_path, "0" * 64, ranks, new, batches_of(data)).restore(epoch=0, round_=1)
    new.model.load_state_dict(old.model.state_dict())
    for trainer in trainers:
        trainer.step([tokens(seed=1)])
    assert new.optimizer.param_groups[0]["fused"]
    assert torch.allclose(first_moments(new), first_moments(old), atol=1e-7)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no folder with a config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read the configuration"),
        (lambda folder: configure(folder, model_type="t5"), "`t5` is no causal language model"),
        (lambda folder: configure(folder, model_type="own"), "never runs a model's own code"),
        (lambda folder: configure(folder, hidden_size="wide"), "hidden_size"),
        (lambda folder: configure(folder, max_position_embeddings=8), "past the model's 8 positions"),
        (
            lambda folder: configure(folder, intermediate_size=96),
            r"\[64, 128\], but the model needs \[64, 96\]",
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Cannot read the weights"),
        (lambda folder: cut_short(folder / "model.safetensors"), "Cannot read the weights"),
        (lambda folder: edit(folder, lambda tensors: tensors.pop(NORM)), f"has no `{NORM}`"),
    ],
)
def test_a_source_that_cannot_be_trained(tmp_path, spoil, message):
    spoil(Path(saved(architectures.llama(), tmp_path / "source")))
    with pytest.raises(UsageError, match=message):
        first_model(str(tmp_path / "source"), tmp_path / "base")


def test_a_mistyped_target_is_refused_with_the_layers_there_are(tmp_path):
    for number, adapter in enumerate(({"targets": ["q_proj", "vproj"]}, {"modules_to_save": ["vproj"]})):
        with pytest.raises(UsageError, match=r"`vproj`, but the layers are: .*v_proj"):
            first_model("tiny", tmp_path / str(number), adapter=adapter)


def test_full_training_of_a_base_quantised_here_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"NF4 cannot be trained.*\[adapter\]"):
        first_model("tiny", tmp_path / "base", model={"quantization": "nf4"}, train=TRAIN)


def test_a_checkpoint_that_is_not_the_runs(tmp_path):
    weights = {path: value for path, value in gathered(tiny_model()).items() if path != "lm_head.weight"}
    save_file(weights | {NORM: torch.ones(3)}, tmp_path / "narrow.safetensors")
    save_file({NORM: weights[NORM]}, tmp_path / "part.safetensors")
    adapted = get_peft_model(tiny_model(), LoraConfig(lora_alpha=32, target_modules="all-linear"))
    adapted.save_pretrained(tmp_path / "adapter")
    for number, (name, run, message) in enumerate(
        (
            ("missing", {}, "missing"),
            ("narrow.safetensors", {}, r"\[3\] in .* but \[64\] in the model"),
            ("part.safetensors", {}, "has no `model.embed_tokens.weight`"),
            ("adapter", {}, r"no \[adapter\] table"),
            ("adapter", {"adapter": {}}, "`lora_alpha` = 32, but the run's .* gives 16"),
        )
    ):
        with pytest.raises(UsageError, match=message):
            first_model("tiny", tmp_path / str(number), tmp_path / name, **run)


@pytest.mark.slow
def test_torchs_threads_do_not_spin_while_they_wait():
    script = "from p2pd.learner.libraries import tame_libraries; tame_libraries(); import torch"
    env = plain_environment(OMP_DISPLAY_ENV="verbose", OMP_NUM_THREADS="2")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert "GOMP_SPINCOUNT = '0'" in done.stderr


@pytest.mark.slow
def test_loading_a_model_opens_no_connection_and_prints_nothing(tmp_path):
    script = (
        "import os, sys\n"
        "network = ('socket.connect', 'socket.getaddrinfo')\n"
        "sys.addaudithook(lambda event, _: event in network and os._exit(9))\n"
        "from p2pd.learner.libraries import tame_libraries\n"
        "tame_libraries()\n"
        "from pathlib import Path\n"
        "from tests.learner.support import first_model, tokens\n"
        "first_model(sys.argv[1], Path(sys.argv[2]), adapter={}, model={'quantization': 'nf4'})(tokens())"
    )
    command = [sys.executable, "-c", script, saved(architectures.llama(), tmp_path / "a"), tmp_path / "base"]
    done = subprocess.run(command, capture_output=True, text=True, env=plain_environment())
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
