"""The APIs that clients speak. Each is a thin translation to a `Query`, and from its updates to a reply."""
