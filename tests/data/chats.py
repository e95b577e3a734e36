"""Made-up conversations and templates, and what training makes of them as one line of text."""

import json
from itertools import groupby

from p2pd.core.config import DataSettings
from p2pd.core.config_reader import check_settings
from p2pd.data.dataset import Dataset
from p2pd.data.encoding import Encoder
from p2pd.data.survey import survey
from p2pd.data.token_survey import TokenSurvey
from p2pd.learner.builtin.tiny import tiny_tokenizer

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TIDE = {
    "name": "tide",
    "description": "The height of the tide.",
    "parameters": SCHEMA | {"required": ["port"]},
}
TOOLS = [{"type": "function", "function": TIDE}]
CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
)


def template(turn="{{ m.content }}{{ eos_token }}", last=""):
    return (
        "{% for m in messages %}<{{ m.role }}>" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% else %}" + last + "{% endif %}"
    )


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(port, number=1, arguments=None):
    function = {"name": "tide", "arguments": arguments or {"port": port}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(content, number=1):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call{number:05}", "content": content}


def tokenizer_with(source, **special):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = source
    return tokenizer


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def report(path, tokenizer=None, length=4096, stops=(), arguments=None, **settings):
    reading = check_settings(settings, DataSettings, "node.toml")
    encoder = tokenizer and Encoder(tokenizer, length, reading.skip_bad_records, stops, arguments)
    return survey(Dataset(str(path), reading), 100, encoder and TokenSurvey(tokenizer, encoder))


def runs(tokens):
    """Whether each run of tokens counts, and its text."""
    groups = groupby(tokens, lambda token: token["counts"])
    return [(counts, "".join(token["text"] for token in run)) for counts, run in groups]


def shown(tokens):
    """What counts is in «», and the end token is $."""
    return "".join(f"«{text}»" if counts else text for counts, text in runs(tokens)).replace("<|end|>", "$")
