"""From the states of all ranks to an incident.

Everything here is a pure function of frozen records: it reads no clock, file or store, and needs no torch. ``pairing``
compares the ranks' journals, and ``rules`` says who is at fault and what to do.
"""
