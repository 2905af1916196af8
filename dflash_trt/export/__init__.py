"""From the torch definition to ONNX graphs in a bundle."""
