"""Measuring speed and acceptance against other implementations."""
