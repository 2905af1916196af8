"""Number formats: their table, packed matrices, rounding to them, and how checkpoints and graphs hold them."""
