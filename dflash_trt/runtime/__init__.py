"""The draft-verify loop and what it runs on."""
