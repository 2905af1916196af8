"""The KvInject plugin, which both building and running an engine need."""
