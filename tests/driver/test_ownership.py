"""What import-linter cannot see of the daemon's structure: a view is frozen, and a class name is unique."""

import ast
import dataclasses
from collections import Counter
from types import MappingProxyType

from pydantic import BaseModel

from tests.harness import ROOT
from tests.simulation.world import World


def mutable_parts(value):
    if isinstance(value, BaseModel) and value.model_config["frozen"]:
        parts = [getattr(value, name) for name in type(value).model_fields]
    elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, MappingProxyType):
        parts = value.values()
    elif isinstance(value, tuple | frozenset):
        parts = value
    else:
        return [] if isinstance(value, str | int | float | None) else [value]
    return [found for part in parts for found in mutable_parts(part)]


def test_a_view_can_change_neither_the_machine_nor_itself():
    world = World(4)
    world.hosts[3].sends_nan = True
    world.start().until_round(3)
    view = world.hosts[0].view
    before = repr(view)
    world.until_round(8)

    assert view.faults and view.statuses and view.candidates and view.recent_heads
    assert mutable_parts(view) == []
    assert repr(view) == before


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "p2pd").rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
