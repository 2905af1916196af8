"""A TensorRT-LLM engine as the target. Nothing outside this folder knows its quirks."""
