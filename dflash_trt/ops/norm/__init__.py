"""Root-mean-square normalisation, with the sum before it or the gate after it."""
