"""The torch definition of targets and drafters, which export, the torch backend and training all use."""
