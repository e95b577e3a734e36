"""An encoder-decoder, on JSON Lines with `source` and `target`.

python seq2seq.py google-t5/t5-small pairs.jsonl
"""

import json
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import p2pd

name, file = sys.argv[1:]
pairs = [json.loads(line) for line in Path(file).read_text().splitlines()]
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)


def encoded(batch, side):
    texts = [pair[side] for pair in batch]
    return tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")


with p2pd.attach(model, optimizer=optimizer) as swarm:
    while not swarm.finished:
        batch = random.choices(pairs, k=8)
        source, target = encoded(batch, "source"), encoded(batch, "target")
        labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
        loss = model(input_ids=source.input_ids, attention_mask=source.attention_mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        swarm.step(work=target.attention_mask.sum(), loss=loss)
