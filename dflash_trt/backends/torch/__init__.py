"""The torch definition as a backend."""
