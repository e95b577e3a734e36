"""The published vectors hold for the product and for the plain-Python reading of the specification."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from p2pd import weights
from p2pd.core.canonical import digest, pack
from p2pd.core.genesis import TensorSpec
from p2pd.core.manifest import MergeSettings
from p2pd.tensors import exchange
from p2pd.tensors.dtypes import numpy_dtype
from p2pd.tensors.inventory import layout_hash, schema_hash
from tests.tensors import reference
from tests.tensors.support import ROOT, write_delta


def vectors(name):
    document = json.loads((ROOT / "protocols/vectors" / f"{name}.json").read_text())
    assert document["version"] == 1
    return pytest.mark.parametrize("case", document["cases"], ids=lambda case: case["name"])


def specs_of(case):
    return [TensorSpec.model_validate_json(json.dumps(each)) for each in case["tensors"]]


def written(path, text):
    path.write_bytes(bytes.fromhex(text))
    return path


@vectors("ids")
def test_ids(case):
    assert pack(case["value"]).hex() == case["msgpack"]
    assert (
        digest(case["domain"], case["value"]) == reference.digest(case["domain"], case["value"]) == case["id"]
    )


@vectors("inventories")
def test_inventory_hashes(case):
    ordered = sorted(case["tensors"], key=lambda each: each["path"].encode())
    schema = [[t["path"], t["kind"], t["shape"], math.prod(t["shape"])] for t in ordered]
    layout = [[t["path"], t["shape"]] for t in ordered if t["role"] != "frozen" and "tied_to" not in t]
    assert schema_hash(specs_of(case)) == reference.digest("schema", schema) == case["schema_hash"]
    assert layout_hash(specs_of(case)) == reference.digest("layout", layout) == case["layout_hash"]


@vectors("descriptors")
def test_canonical_files_and_their_descriptors(case):
    stored = {
        p: np.array(t["values"], numpy_dtype(t["dtype"])).reshape(t["shape"])
        for p, t in case["stored"].items()
    }
    data = weights.to_bytes(weights.Tensors(stored, case["ties"]), case["descriptor"]["format"])
    assert data.hex() == case["file"]
    found = weights.describe(data, chunk_bytes=case["chunk_bytes"], head=case["descriptor"].get("head"))
    assert found.model_dump(mode="json", exclude_none=True) == case["descriptor"]
    assert found.id == reference.digest("artifact", case["descriptor"]) == case["id"]


@vectors("codecs")
def test_codecs(case, tmp_path):
    cut = weights.load(bytes.fromhex(case["cut"]))
    path = write_delta(tmp_path, "d", cut, specs_of(case), case["name"])
    assert path.read_bytes().hex() == case["file"]
    assert exchange.screen_delta(path, specs_of(case), case["name"]) == pytest.approx(case["norm"], rel=1e-12)
    for tensor in case["tensors"]:
        decoded = reference.decode(path.read_bytes(), tensor, case["name"], case["tensors"])
        assert decoded == case["decoded"][tensor["path"]]


@vectors("merges")
def test_merges(case, tmp_path):
    parent = written(tmp_path / "parent", case["parent"])
    momentum = case["momentum"] and written(tmp_path / "momentum", case["momentum"])
    terms = [
        exchange.Term(
            tuple(written(tmp_path / f"{i}-{j}", file) for j, file in enumerate(term["files"])),
            term["weight"],
            term["scale"],
        )
        for i, term in enumerate(case["terms"])
    ]
    head, carried, settings = tmp_path / "head", tmp_path / "carried", MergeSettings(**case["settings"])
    exchange.outer_step(
        parent, momentum, terms, specs_of(case), settings, weights_out=head, momentum_out=carried
    )
    assert head.read_bytes().hex() == case["next_weights"]
    assert (carried.read_bytes().hex() if carried.exists() else None) == case["next_momentum"]
    descriptor = exchange.describe(head, kind="full_head", schema_hash=schema_hash(specs_of(case)))
    assert descriptor.id == case["next_weights_id"]
    plain = [([path.read_bytes() for path in term.paths], term.weight, term.scale) for term in terms]
    assert reference.outer_step(
        parent.read_bytes(), momentum and momentum.read_bytes(), plain, case["tensors"], case["settings"]
    ) == (
        reference.tensors_of(head.read_bytes()),
        reference.tensors_of(carried.read_bytes()) if carried.exists() else {},
    )


@pytest.mark.slow
def test_the_bytes_are_the_same_without_numpys_vector_instructions():
    script = (
        "from numpy._core._multiarray_umath import __cpu_dispatch__ as paths, __cpu_features__ as used\n"
        "from tests.tensors.workload import fingerprint\n"
        "print(any(used[path] for path in paths), fingerprint())"
    )
    scalar, vector = (
        subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, env=os.environ | extra, capture_output=True, check=True
        ).stdout.split()
        for extra in ({"NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__)}, {})
    )
    assert scalar == [b"False", vector[1]]
