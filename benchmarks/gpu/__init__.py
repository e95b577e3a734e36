"""The learner's memory and speed, beside stock transformers with PEFT and bitsandbytes."""
