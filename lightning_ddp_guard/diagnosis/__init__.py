"""Rank states in, an incident out, and its renderings. Pure, and free of torch."""
