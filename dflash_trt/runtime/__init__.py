"""The host's side of decoding: the engine, its scheduler, and each request's tokens and text."""
