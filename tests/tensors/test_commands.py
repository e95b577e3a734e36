import contextlib
import json
import math
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from p2pd import weights
from p2pd.cli.main import main
from p2pd.core.genesis import Base, Genesis
from p2pd.core.home import Home, Identity
from p2pd.core.keys import Key
from p2pd.core.membership import Credential, Grant
from p2pd.core.records import Head, SignedGenesis, SignedHead
from p2pd.store.store import Store
from p2pd.tensors.exchange import describe
from p2pd.tensors.inventory import exchanged
from tests.tensors.support import ROOT, contents, f32, spec, write_delta


@pytest.fixture
def p2pd(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds base, a and b, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("P2PD_HOME", str(tmp_path / "home"))
    for name, value in (("base.safetensors", 10), ("a.bpk", 12), ("b.mpk.gz", 18)):
        weights.save({"w": f32(value, value), "steps": np.array(7)}, name)

    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", ["p2pd", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == code, err
        return err if code else out

    return run


def test_inspect_shows_the_inventory_hashes_and_chunks(p2pd):
    descriptor, found = weights.describe("a.bpk"), weights.inventory("a.bpk")
    text = p2pd("inspect a.bpk --chunks")
    assert text.splitlines()[1].split() == ["steps", "int", "I64", "scalar", "1", "-"]
    for word in (found.schema_hash, found.layout_hash, descriptor.id, descriptor.chunks[0].hash, "full"):
        assert word in text
    report = json.loads(p2pd("inspect a.bpk --json"))
    assert (report["tensor_count"], report["scalar_count"], report["artifacts"][0]["id"]) == (
        2,
        3,
        descriptor.id,
    )


def test_inspect_says_what_differs_and_by_how_much(p2pd):
    weights.save({"w": np.array([10, 14], np.float16), "new": f32(1)}, "other")
    report = json.loads(p2pd("inspect base other --json"))
    assert report["structure"] == {
        "new": "is only in other",
        "steps": "is only in base",
        "w": "has the dtypes F32 and F16",
    }
    relative = pytest.approx(4 / math.hypot(10, 10))
    assert report["changes"] == [{"path": "w", "changed": 1, "largest": 4, "norm": 4, "relative": relative}]
    assert ["w", "1/2", "4", "4", "0.283"] in [
        line.split() for line in p2pd("inspect base other").splitlines()
    ]


def test_inspect_takes_a_nan_for_itself_and_reports_a_new_one(p2pd):
    weights.save({"w": f32(math.nan, -math.inf), "steps": np.array(7)}, "nan")
    assert p2pd("inspect nan nan") == "All 2 tensors are identical.\n"
    assert json.loads(p2pd("inspect base nan --json"))["changes"][0]["largest"] is None


def test_names_from_a_file_cannot_drive_the_terminal(p2pd):
    weights.save(weights.Tensors({"\x1b[2Jw\n": f32(1)}, None, {"\x1b": "\x1b"}), "odd")
    for text in (p2pd("inspect odd"), p2pd("inspect odd base"), p2pd("merge --base base odd -o out", 1)):
        assert "\x1b" not in text
        assert "\\x1b[2Jw\\n" in text


def found_a_run(home, source):
    key, found = Key.generate(), weights.inventory(source)
    grant = Grant(run="0" * 64, invite=key.public)
    credential = Credential.enrol(grant, key.sign(grant.id), key, key.public)
    home.path.mkdir()
    home.identity_file.write_text(Identity(owner=key.public, credential=credential).model_dump_json())
    with Store(home, key.public) as store, store.artifacts.draft() as draft:
        draft.write_bytes(
            weights.to_bytes({s.path: weights.load(source)[s.path] for s in exchanged(found.specs)})
        )
        descriptor = describe(draft, kind="full_head", schema_hash=found.schema_hash)
        store.artifacts.add(draft, descriptor)
        genesis = Genesis(
            run=grant.run,
            tensors=found.specs,
            schema_hash=found.schema_hash,
            layout_hash=found.layout_hash,
            weights=descriptor.ref,
            base=Base(fingerprint="0" * 64, length=0),
        )
        first = SignedHead.sign(Head.first(genesis), key, credential)
        store.ledger.found(SignedGenesis(genesis=genesis, signature=key.sign(genesis.id)), first)
    return first.head


def test_inspect_reads_a_head_from_the_store(p2pd):
    assert "`tip` is no file" in p2pd("inspect tip", 2)
    head = found_a_run(Home.locate(), "base")
    for name in ("tip", "0", head.id[:12]):
        report = json.loads(p2pd(f"inspect {name} --json"))
        assert (report["head"], report["artifacts"][0]["id"]) == (head.id, head.weights.id)
        assert report["schema_hash"] == weights.inventory("base").schema_hash
    assert json.loads(p2pd("inspect tip a.bpk --json"))["changes"][0]["largest"] == 2
    assert "no round or head" in p2pd("inspect 5", 2)


def test_a_head_compares_with_its_tied_names_and_under_the_names_of_peft(p2pd):
    live = dict.fromkeys(("base_model.model.k.lora_A.default.weight", "q.lora_A.default.weight"), f32(1))
    found_a_run(Home.locate(), weights.save(live, "live"))
    weights.save({f"base_model.model.{layer}.lora_A.weight": f32(1) for layer in "kq"}, "saved")
    for line in ("inspect tip live", "inspect tip saved", "inspect saved tip"):
        assert p2pd(line) == "All 2 tensors are identical.\n"
    assert "no tensor of the same name and shape" in p2pd("inspect tip base")


def test_convert_goes_by_extension_and_overwrites_only_with_force(p2pd):
    assert p2pd("convert a.bpk out.json.gz").startswith("Wrote out.json.gz: 2 tensors")
    assert "--force" in p2pd("convert base out.json.gz --precision half", 2)
    assert contents(weights.load("out.json.gz")) == contents(weights.load("a.bpk"))
    p2pd("convert base out.json.gz --precision half --force")
    assert weights.describe("out.json.gz").precision == "half"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("a.bpk:1 b.mpk.gz:3", 16.5), ("b.mpk.gz:3 a.bpk --root-ema 0.25", 11.625), ("a.bpk:0", 10)],
)
def test_merge_takes_any_formats(p2pd, arguments, expected):
    p2pd(f"merge --base base.safetensors {arguments} -o out")
    assert weights.load("out.safetensors")["w"].tolist() == [expected, expected]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inspect nowhere.pt", "nowhere.pt does not exist"),
        ("inspect .", "holds none of model.safetensors"),
        ("inspect /dev/null", "not an ordinary file"),
        ("inspect a.bpk --max-expanded lots", "a number and a unit"),
        ("convert a.bpk out.onnx", "extension of no tensor format"),
        ("convert a.bpk nowhere/out.bpk", "folder nowhere does not exist"),
        ("convert a.bpk .", "is a folder"),
        ("merge --base base a.bpk:heavy -o out", "`heavy` in `a.bpk:heavy` is no number"),
        ("merge --base base a.bpk:-1 -o out", "a.bpk: A candidate has the weight -1"),
        ("merge --base base a.bpk --root-ema 2 -o out", "from 0 to 1"),
        ("merge --base base a.bpk -o base", "--force"),
    ],
)
def test_wrong_usage_is_explained_and_writes_nothing(p2pd, line, words):
    before = set(Path().iterdir())
    assert words in p2pd(line, 2)
    assert set(Path().iterdir()) == before


def test_a_terminal_gets_a_progress_bar(p2pd):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "p2pd", "merge", "--base", "base", "a.bpk", "-o", "out"]
    subprocess.run(command, stderr=theirs, env={"PYTHONPATH": str(ROOT), "TERM": "xterm"}, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other end is closed
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    assert b"Merging" in shown
    assert b"100%" in shown


def test_the_examples_in_the_manual_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tensors.md").read_text(), re.DOTALL))
    exec(blocks["python"], {})
    assert list(weights.load("merged.bpk")) == ["bias", "weight"]
    assert weights.load(blocks["json"].encode())["w"].tolist() == [[1.5, -2], [0, math.inf]]


@pytest.mark.parametrize("codec", ["int8", "int2"])
def test_a_packed_delta_is_shown_as_it_is_stored_and_never_merged(p2pd, tmp_path, codec):
    write_delta(tmp_path, "d", {"w": f32(1, 2)}, [spec("w", 2)], codec).rename("delta.safetensors")
    assert f"p2pd.codec = {codec}" in p2pd("inspect delta.safetensors")
    assert "packed delta" in p2pd("merge --base delta.safetensors delta.safetensors -o out", code=1)
