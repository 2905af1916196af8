"""The device's side of decoding: prefill and the round."""
