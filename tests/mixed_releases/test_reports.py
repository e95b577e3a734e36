"""The reports that test_commands.py leaves out have every field that the old release printed."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from p2pd.control.learner_messages import Describe, Description, Found
from p2pd.core.genesis import Adapter, TensorSpec
from tests.data import chats
from tests.harness import p2pd
from tests.mixed_releases.test_commands import fields
from tests.releases.test_releases import changed_vectors
from tests.scripted_learner import hand_over

pytestmark = pytest.mark.slow


def found_with_an_adapter(node):
    description = node.ask(Describe(), Description)
    genesis = Found(
        tensors=(TensorSpec(path="w", kind="float", shape=(4,), role="trainable"),),
        weights=hand_over(description, np.zeros(4)),
        base_fingerprint="0" * 64,
        base_length=0,
        adapter=Adapter(config="{}", layers={"lora": 1}, only_adapters=True),
    )
    node.ask(genesis, Description)
    node.wait_round(0)


def test_reports_on_a_home_on_tensor_files_and_on_data_keep_their_fields(cluster, old, new, tmp_path):
    node = old.found(cluster).start()
    found_with_an_adapter(node)
    one, other = tmp_path / "one.safetensors", tmp_path / "other.safetensors"
    save_file({"w": np.zeros(4, np.float32), "b": np.zeros(1, np.float32)}, one)
    save_file({"w": np.ones(4, np.float32)}, other)
    data = chats.write_lines(tmp_path / "chats.jsonl", {"messages": [chats.user("?"), chats.assistant("!")]})

    for words in (
        ("adapters", "--home", node.home),
        ("doctor", "--home", node.home),
        ("inspect", "0", "--chunks", "--home", node.home),
        ("inspect", one),
        ("inspect", one, other),
        ("data", data),
    ):
        then, now = (p2pd(*words, "--json", prefix=each.prefix, check=False) for each in (old, new))
        assert then.returncode == now.returncode, (words, then.stderr, now.stderr)
        assert set() < fields(json.loads(then.stdout)) <= fields(json.loads(now.stdout)), words


def test_its_vectors_still_stand(old):
    assert list(changed_vectors(old.root / "protocols/vectors")) == []
