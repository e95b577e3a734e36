"""Made-up chats, in which the assistant asks a tool for the height of the tide."""

import random

from tests.data import chats

PORTS = ("Dover", "Brest", "Bergen", "Cork", "Porto", "Kiel", "Hull", "Oban", "Vigo", "Riga")
QUESTIONS = ("How high is the tide at {}?", "What is the tide at {} now?", "Can I sail from {}?")
_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}"
TEMPLATE = _TOOLS + chats.template("{{ m.content or '' }}" + chats.CALLS + "{{ eos_token }}")
ROW_TOKENS = 256  # holds a whole chat, at one token a byte


def write_chats(path, count):
    """Files of different names hold different chats."""
    chance = random.Random(path.name)
    return chats.write_lines(path, *(_chat(chance) for _ in range(count)))


def _chat(chance):
    port, height = chance.choice(PORTS), f"{chance.uniform(0, 9):.2f}"
    messages = [
        chats.user(chance.choice(QUESTIONS).format(port)),
        chats.assistant("", tool_calls=[chats.call(port)]),
        chats.result(height),
        chats.assistant(f"The tide at {port} is {height} metres."),
    ]
    return {"messages": messages, "tools": chats.TOOLS}
