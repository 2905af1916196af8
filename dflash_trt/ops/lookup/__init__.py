"""Drafting from a request's own text."""
