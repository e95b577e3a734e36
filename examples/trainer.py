"""An ordinary `transformers.Trainer` script. Only `callbacks=` joins it to the swarm.

python trainer.py HuggingFaceTB/SmolLM2-135M corpus.txt out/
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import p2pd

name, corpus, out = sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(name)(Path(corpus).read_text(), verbose=False)["input_ids"]
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 64, 64)]
dtype = "auto" if torch.cuda.is_available() else torch.float32  # many CPUs are very slow in bfloat16
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(name, dtype=dtype), LoraConfig(target_modules="all-linear")
)

trainer = Trainer(
    model,
    TrainingArguments(out, num_train_epochs=1, learning_rate=1e-3, eval_strategy="epoch", report_to="none"),
    train_dataset=rows[8:],
    eval_dataset=rows[:8],
    callbacks=[p2pd.TrainerCallback()],
)
trainer.train()
trainer.save_model()
