"""Choosing the rows that sparse attention reads."""
