"""The memory behind the models' state."""
