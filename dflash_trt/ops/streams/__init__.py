"""Several residual streams, which each block reads a mix of and adds its result to."""
