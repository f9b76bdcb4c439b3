"""What the layers pass to each other: incidents, rank states, findings, and the names that they agree on."""
