"""The ranks of one host: the status that they share in memory, which of them are alive, and which one leads."""
