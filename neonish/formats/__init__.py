"""The files that hold models: neonish's checkpoints, neon's pickles, and ONNX."""
