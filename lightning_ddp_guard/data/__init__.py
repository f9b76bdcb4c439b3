"""The loaders of both kinds of loop: what they are, their padding, and the audits of what the ranks read."""
