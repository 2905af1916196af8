"""The bundle on disk: its manifest, its graphs and weights, and its engines' records."""
