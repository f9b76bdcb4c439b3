"""From the states of all ranks to an incident. It is pure, and needs no torch."""
