"""How many rows a round can have."""

# The largest tree and the largest block of a drafter, and the most taps that wait for it. A row's ancestors are the
# bits of one 32-bit word, so a longer step must be a chain.
DECODE_ROWS = 32


LONGEST_ROUND = DECODE_ROWS + 1  # a chain of the largest block, if the anchor's row drafts too
