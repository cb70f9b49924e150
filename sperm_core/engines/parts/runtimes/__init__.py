"""Running the two networks: by ONNX Runtime on a CPU, and by PyTorch on a GPU."""
