"""LoRA adapters: finding them in a model, pinning their configuration, and recording their values."""
