"""How much memory a model needs, and which limits suit a device."""
