"""Building a tree of drafts, and accepting along it."""
