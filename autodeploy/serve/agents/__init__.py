"""What the chat, Responses and Messages APIs share in taking an agent's history and tools."""
