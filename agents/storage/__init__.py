"""What goes to disk and comes back: run folders, checkpoints, logs, plots and ONNX."""
