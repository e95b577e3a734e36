"""`p2pd track`: a run's curves, for TensorBoard, Weights & Biases and MLflow."""
