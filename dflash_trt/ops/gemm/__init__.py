"""Products with a quantised matrix."""
