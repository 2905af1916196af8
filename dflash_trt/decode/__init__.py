"""The device's side of decoding: the round, trees, sampling, and the choice of what to run."""
