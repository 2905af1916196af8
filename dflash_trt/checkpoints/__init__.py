"""Reading checkpoints: their files, each trainer's spelling of a config, and their weights."""
