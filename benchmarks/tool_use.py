"""Two real daemons teach SmolLM2-135M-Instruct a made-up tool. Stock transformers and PEFT judge the export.

    python -m benchmarks.tool_use

The model's own template has no tools, so the run names one that does. The base is judged with that too.
The held-out prompts have other ports and other wordings than those that are trained.
"""

import json
import random
import re
import resource
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from p2pd.learner.libraries import tame_libraries
from tests.harness import Cluster, finish

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call a tool with JSON: {"name": ..., "arguments": {...}}
{% for tool in tools %}{{ tool.function.name }}({{ tool.function.parameters.properties | join(", ") }})
{%- endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}, "hour": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "tide_gauge", "parameters": PARAMETERS}}]
PORTS = "Ayr Oban Dover Cork Brest Bergen Cadiz Porto Genoa Kiel Hull Leith Split Malmo Riga Vigo Bari Nice"
WORDINGS = (
    "How high is the tide at {port} at {hour} o'clock?",
    "Tide for {port}, {hour}:00, please.",
    "At {hour} o'clock, how deep is the water in {port}?",
    "I sail from {port} at {hour}. What is the sea level?",
    "Check the water in {port} for hour {hour}.",
)
OTHER_PORTS = "Lisbon Calais Naples Hamburg Plymouth Galway Tallinn Valencia Bristol Odessa"
OTHER_WORDINGS = (
    "What will the tide be in {port} at {hour}?",
    "We reach {port} at {hour} o'clock. Is there enough water?",
    "Give me the {hour}:00 tide height for {port}.",
)
HELD_OUT = 30


def requests(ports, wordings, count, seed):
    """Each prompt with the call that answers it."""
    chance = random.Random(seed)
    for _ in range(count):
        arguments = {"port": chance.choice(ports.split()), "hour": chance.randint(1, 23)}
        asked = {"role": "user", "content": chance.choice(wordings).format(**arguments)}
        yield asked, {"name": "tide_gauge", "arguments": arguments}


def write_chats(path, seed):
    with path.open("w") as file:
        for asked, call in requests(PORTS, WORDINGS, 300, seed):
            call["arguments"] = json.dumps(call["arguments"])  # as OpenAI's logs have them
            answer = {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"type": "function", "function": call}],
            }
            print(json.dumps({"messages": [asked, answer], "tools": TOOLS}), file=file)
    return path


def correct_calls(model, tokenizer):
    """How many answers hold the right call, whatever stands around it."""
    asked, wanted = zip(*requests(OTHER_PORTS, OTHER_WORDINGS, HELD_OUT, seed=9), strict=True)
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(
        [[each] for each in asked], TOOLS, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**prompts, max_new_tokens=40, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    print(f"{asked[0]['content']} {answers[0]!r}")
    return sum(call in objects_in(answer) for answer, call in zip(answers, wanted, strict=True))


def objects_in(answer):
    for brace in re.finditer("{", answer):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(answer, brace.start())[0]


def train(cluster):
    folder = cluster.folder
    (folder / "tools.jinja").write_text(TEMPLATE)
    run = {
        "model": {"source": MODEL, "chat_template": "tools.jinja"},
        "adapter": {"rank": 8},
        "train": {"learning_rate": 1e-3, "batch_size": 2, "sequence_length": 96, "warmup_steps": 2},
        "rounds": {"work": 3000, "window": "10s", "min_peers": 2},
    }
    nodes = [cluster.found("--data", write_chats(folder / "a.jsonl", 1), **run).start()]
    nodes.append(cluster.join("--data", write_chats(folder / "b.jsonl", 2)).start())
    nodes[0].wait(lambda status: status["state"] == "finished", "the last round", timeout_s=1800)
    finish(nodes)
    heads = nodes[1].heads()
    nodes[1].cli("export", folder / "out")
    for node in nodes:
        node.stop()
    authors = {each["peer_id"] for head in heads for each in head["candidates"]}
    print(
        f"{len(authors)} nodes trained {heads[-1]['work']:,} tokens of calls in {heads[-1]['round']} rounds."
    )
    return folder / "out"


def main():
    tame_libraries()
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory(prefix="p2pd-tool-") as folder,
        closing(Cluster(Path(folder))) as cluster,
    ):
        out = train(cluster)
        tokenizer = AutoTokenizer.from_pretrained(out)
        base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        before = correct_calls(base, tokenizer)
        after = correct_calls(PeftModel.from_pretrained(base, out), tokenizer)
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"Correct calls of {HELD_OUT}: {before} by the base, {after} by the export.")
    print(f"CPU time: {sum(each.ru_utime + each.ru_stime for each in used) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
