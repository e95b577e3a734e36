"""Which fields of a record play which role."""

from collections.abc import Iterable, Mapping, Sequence

from p2pd.core.text import printable
from p2pd.data.examples import Broken, folded

FieldLayout = dict[str, str]  # for each role, the record's own name of the field

_PAIRS: tuple[FieldLayout, ...] = (
    {"chosen": "chosen", "rejected": "rejected"},
    {"chosen": "chosen_response", "rejected": "rejected_response"},
    {"chosen": "preferred_output", "rejected": "non_preferred_output"},
)
_SINGLES: tuple[FieldLayout, ...] = (
    {"text": "text"},
    {"prompt": "prompt", "completion": "completion"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"instruction": "instruction", "output": "output"},
    {"instruction": "instruction", "output": "response"},
    {"instruction": "prompt", "output": "response"},
    {"instruction": "question", "output": "answer"},
)
# For each role, the names that it may have, best first.
_OF_A_CHAT = {
    "system": ("system",),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "arguments": ("chat_template_kwargs",),
}
_OF_AN_INSTRUCTION = {"input": ("input", "context"), "history": ("history",)}
_LABEL = {"label": ("label", "kto_tag")}
_PROMPTS_OF_A_PAIR = (
    ("prompt", "prompt"),
    ("prompt", "messages"),
    ("prompt", "conversations"),
    ("instruction", "instruction"),
    ("instruction", "question"),
    ("prompt", "input"),
)


class Unclear(Broken):
    """It is not clear which fields to learn from."""


def layouts(names: Iterable[str], chosen: Mapping[str, str]) -> list[FieldLayout]:
    """Every way to read a record with these fields. Those of a pair come first."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    found = []
    for wanted in [chosen] if chosen.keys() - {"label"} else _PAIRS + _SINGLES:
        roles = {**wanted, **chosen}
        if not all(folded(name) in spellings for name in roles.values()):
            continue
        if wanted is not chosen:
            roles = _with_what_is_beside(roles, spellings)
        # Naming a text's field is how to learn every text, whatever its label says of it.
        if "chosen" not in roles and "text" not in chosen:
            roles = _with_present(roles, _LABEL, spellings)
        ways: list[FieldLayout] = [{}]
        for role, name in roles.items():
            options = spellings[folded(name)]
            options = [name] if role in chosen and options.count(name) == 1 else options[:2]
            ways = [way | {role: option} for way in ways for option in options]
        found += ways
    return found


def layout_of(names: Sequence[str], chosen: Mapping[str, str]) -> FieldLayout:
    found = layouts(names, chosen)
    # Beside a pair, `messages` is its prompt or a copy of its chosen side.
    found = [way for way in found if "chosen" in way] or found
    if len(found) == 1:
        return found[0]
    if found:
        ways = " or ".join(" + ".join(f"`{name}`" for name in way.values()) for way in found)
        raise Unclear(f"is ambiguous: it can be read by {printable(ways, 300)}")
    wanted = " and ".join(f"`{name}`" for name in chosen.values()) or "the fields of a known layout"
    raise Unclear(f"lacks {wanted}, and has: {printable(', '.join(filter(None, names)), 300) or 'none'}")


def _with_what_is_beside(roles: FieldLayout, present: Mapping[str, object]) -> FieldLayout:
    if "text" in roles:
        return roles
    if "chosen" in roles:
        roles = dict([each for each in _PROMPTS_OF_A_PAIR if each[1] in present][:1]) | roles
    if "instruction" in roles:
        roles = _with_present(roles, _OF_AN_INSTRUCTION, present)
    return _with_present(roles, _OF_A_CHAT, present)


def _with_present(
    roles: FieldLayout, optional: Mapping[str, Sequence[str]], present: Mapping[str, object]
) -> FieldLayout:
    roles = dict(roles)
    for role, names in optional.items():
        for name in names:
            if name in present and name not in map(folded, roles.values()):
                roles.setdefault(role, name)
    return roles
