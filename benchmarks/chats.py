"""Rendering and masking a conversation, against `apply_chat_template` with tokenizing.

    python -m benchmarks.chats

It takes every template that TRL ships, and SmolLM2's tokenizer. Times are CPU time, the best of several.
"""

import time
from statistics import median

from p2pd.learner.libraries import tame_libraries

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "When is high water at port number {} tomorrow, and is it safe to leave before then?"
ANSWER = "High water at port {} is at six. Wait until the hour before it, since the bar is shallow. " * 3


def conversation(kind, exchanges, first):
    """No two are the same."""
    from tests.data.chats import TOOLS, assistant, call, result, user

    messages = []
    for n in range(first, first + exchanges):
        messages.append(user(QUESTION.format(n)))
        if kind == "tool":
            messages += [assistant("", tool_calls=[call(f"port {n}", n)]), result(f"{n} metres", n)]
        thought = {"reasoning_content": f"The table for port {n} says so."} if kind == "reasoning" else {}
        messages.append(assistant(ANSWER.format(n, n, n), **thought))
    return {"messages": messages} | ({"tools": TOOLS} if kind == "tool" else {})


def cpu_s(action, batch):
    began = time.process_time()
    for each in batch:
        action(each)
    return (time.process_time() - began) / len(batch)


def measure(tokenizer, kind):
    """For each number of exchanges, p2pd's time and transformers'. None if either refuses."""
    from jinja2 import TemplateError

    from p2pd.core.errors import UsageError
    from p2pd.data.encoding import Encoder
    from p2pd.data.examples import Example

    encoder = Encoder(tokenizer, 1 << 24)

    def ours(chat):
        return list(encoder.pieces([Example("chat", chat)]))

    def theirs(chat):
        return tokenizer.apply_chat_template(chat["messages"], chat.get("tools"))

    try:
        ours(warm := conversation(kind, 2, 0))
        theirs(warm)
    except (UsageError, TemplateError, TypeError):
        return None
    if "list of parts" in str(encoder.warnings):
        return None  # transformers writes none of the text
    found = {}
    for exchanges, repeats, trials in ((1, 2, 9), (5, 1, 7), (50, 1, 3)):
        times = []
        for trial in range(trials):  # in turns, so that other work on the machine slows both alike
            batch = [conversation(kind, exchanges, 100 * (repeats * trial + n)) for n in range(repeats)]
            times.append((cpu_s(ours, batch), cpu_s(theirs, batch)))
        found[exchanges] = [min(each) for each in zip(*times, strict=True)]
    return found


def spread(figures):
    worst = max(figures, key=figures.get)
    return f"{median(figures.values()):.1f}; {figures[worst]:.1f} ({worst})"


def main():
    tame_libraries()
    from transformers import AutoTokenizer

    from tests.data.test_trl_templates import TEMPLATES

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    results = {kind: {} for kind in ("plain", "reasoning", "tool")}
    for file in TEMPLATES:
        tokenizer.chat_template = file.read_text("utf-8")
        for kind, found in results.items():
            if times := measure(tokenizer, kind):
                found[file.stem] = times
    print("Each cell has the median template, and the worst.")
    print("| Records | Templates | Against transformers: 1 exchange | 5 | 50 | 50 against 5 | Its own |")
    for kind, found in results.items():
        cells = [spread({name: t[n][0] / t[n][1] for name, t in found.items()}) for n in (1, 5, 50)]
        cells += [spread({name: t[50][who] / t[5][who] for name, t in found.items()}) for who in (0, 1)]
        print(f"| {kind} | {len(found)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
