"""The path of a collective: it is intercepted, described, written to the journal, and held at the gate."""
