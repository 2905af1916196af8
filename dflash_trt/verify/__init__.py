"""Proving that a bundle computes what its checkpoints do."""
