"""Which kind of round to run, worked out on the host from costs and acceptance."""
