"""The whole of a layer's attention: norms, RoPE, the cache write, and attention itself."""
