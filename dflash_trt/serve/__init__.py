"""The OpenAI-compatible server and the Dynamo worker."""
