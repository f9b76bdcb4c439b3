"""How a verdict reaches the user: terminal text, JSON, HTML and the report folder. It needs no torch."""
