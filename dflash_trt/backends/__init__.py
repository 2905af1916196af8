"""Ways to run a bundle's graphs, a folder each."""
