"""The gated delta rule of a recurrent layer, with its convolution, norms and gates, and its commit."""
