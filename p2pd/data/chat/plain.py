"""The chat template of a base model, which has none of its own."""

from typing import Any

_TURNS = (
    "{% for message in messages %}{{ '' if loop.first else '\\n' }}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ ' ' ~ message.content ~ eos_token }}{% endgeneration %}"
    "{% else %}{{ ' ' ~ message.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\nAssistant:' }}{% endif %}"
)


def plain_template(tokenizer: Any) -> str:
    """It writes the start token if the tokenizer puts one before a text, since a chat is given none."""
    starts_texts = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    return "{{ bos_token }}" + _TURNS if starts_texts else _TURNS
