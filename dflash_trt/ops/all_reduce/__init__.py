"""The sum over ranks."""
