"""Training: the only part of p2pd that imports torch."""
