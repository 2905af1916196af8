"""Products with the experts that each row has chosen."""
