"""ONNX Runtime as a backend, and the rewrites that suit a graph to it."""
