"""Ways to run a bundle's graphs, one file each."""
