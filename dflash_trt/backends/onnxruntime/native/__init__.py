"""Our own kernels for a CPU, in C, as operators of ONNX Runtime."""
