"""How each family writes reasoning and tool calls: reading them, enforcing them, and replaying them as history."""
