"""Choosing a token for every row."""
