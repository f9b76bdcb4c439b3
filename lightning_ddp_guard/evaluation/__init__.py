"""The one-process number: the audit of each evaluation pass, padding, and syncing by name."""
