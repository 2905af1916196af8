"""From the engine's arguments to a running engine: `resolve` decides, `autotune` ranks and `launch` starts."""
