"""Lists what a release offers to users and their programs: `python tests/releases/surface.py`.

It uses only what every release has, so it describes whichever `p2pd` is on the path.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import typing

import pydantic
import typer

import p2pd.control
from p2pd.cli.main import app
from p2pd.control import messages
from p2pd.core.config import NodeSettings, RunFile

PUBLIC_MODULES = ("p2pd", "p2pd.weights", "p2pd.adapters")
REPORTS = (messages.StatusReport, messages.PeersReport, messages.HeadsReport, messages.EventsReport)
PLAIN = (bool, int, float, str, type(None))


def surface():
    """For each command, name, message and file: what it `takes` or has, and which of that it `needs`."""
    found = dict(commands("p2pd", typer.main.get_command(app)))
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            found |= public_name(f"{module.__name__}.{name}", getattr(module, name))
    del found["p2pd.Swarm.__init__"]  # only `attach` can make one, from parts that are private
    for request in control_requests():
        found[f"control {request.model_fields['op'].default}"] = record(request)
    for report in REPORTS:
        found[f"report {report.__name__}"] = entry(record(report)["takes"])
    return found | {"run.toml": record(RunFile), "node.toml": record(NodeSettings)}


def entry(takes=(), needs=()):
    return {"takes": sorted(set(takes)), "needs": sorted(needs)}


def commands(name, command):
    takes, needs = [], []
    annotations = typing.get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            forms = [f"argument {arguments.index(parameter) + 1}"]
        else:
            value = "" if parameter.is_flag else " VALUE"
            forms = [flag + value for flag in (*parameter.opts, *parameter.secondary_opts)]
        takes += forms
        takes += paths(annotations.get(parameter.name), forms[0])
        if parameter.nargs == -1 or parameter.multiple:
            takes.append(f"{forms[0]}, repeated")
        if parameter.required:
            needs.append(forms[0])
    yield name, entry(takes, needs)
    for verb, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {verb}", inner)


def public_name(name, value):
    if not inspect.isclass(value):
        return {name: signature(value) if callable(value) else entry()}
    own = [base for base in reversed(value.__mro__) if base.__module__.startswith("p2pd")]
    members = {member: each for base in own for member, each in vars(base).items()}
    found = {name: entry(f"is a {base.__name__}" for base in value.__mro__[1:] if is_public(base))}
    for member, each in members.items():
        is_method = isinstance(each, classmethod | staticmethod) or inspect.isfunction(each)
        if is_method and (member == "__init__" or not member.startswith("_")):
            found[f"{name}.{member}"] = signature(getattr(value, member))
        elif (is_method and member.endswith("__")) or not member.startswith(("_", "model_")):
            found[f"{name}.{member}"] = entry()  # Python calls such a method, with the arguments that it must
    fields = list(getattr(value, "model_fields", ()))
    fields += [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return found | {f"{name}.{field}": entry() for field in fields if not field.startswith("_")}


def is_public(base):
    return base.__name__ in p2pd.__all__ if base.__module__.startswith("p2pd") else base is not object


def signature(function):
    takes, needs = [], []
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            takes.append(each.kind.description)
            continue
        takes.append(each.name)
        if each.kind != each.KEYWORD_ONLY:
            takes.append(f"{each.name} at {position}")
        if each.default is each.empty:
            needs.append(each.name)
        elif isinstance(each.default, PLAIN):
            takes.append(f"{each.name} = {each.default!r}")
    return entry(takes, needs)


def control_requests():
    for module in pkgutil.iter_modules(p2pd.control.__path__, "p2pd.control."):
        for value in vars(importlib.import_module(module.name)).values():
            if is_record(value) and "op" in value.model_fields:
                yield value


def is_record(value):
    return isinstance(value, type) and issubclass(value, pydantic.BaseModel)


def record(kind):
    needs = [name for name, field in kind.model_fields.items() if field.is_required()]
    return entry(paths(kind, ""), needs)


def paths(annotation, path):
    """Every field under `path`, and the keywords that each may hold."""
    if is_record(annotation):
        for name, field in annotation.model_fields.items():
            inner = f"{path}.{name}".removeprefix(".")
            yield inner
            yield from paths(field.annotation, inner)
    elif typing.get_origin(annotation) is typing.Literal:
        yield from (f"{path} = {word!r}" for word in typing.get_args(annotation))
    else:
        for part in typing.get_args(annotation):
            yield from paths(part, path)


def as_text(found):
    """One line for each entry."""
    lines = (f" {json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    print(as_text(surface()), end="")
