"""Switches: the environment variables that take a tracker offline, or turn a vendor's own telemetry off.

``services`` is the table of them, with the server that each library would use, and ``plan`` decides what to set.
``wandb_runs`` covers the runs that ignore their variable.
"""
