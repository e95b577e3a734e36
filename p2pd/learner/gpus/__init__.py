"""Finding the GPUs, and naming what keeps PyTorch from them. Only `probe` and `choice` import it."""
