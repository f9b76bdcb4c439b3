"""Switches: the environment variables that take a tracker offline, or turn a vendor's own telemetry off.

``services`` is the table of them, with the server that each library would use, and ``plan`` decides what to set.
``loaded`` covers the libraries that are imported already, and ``wandb_runs`` the runs that ignore their variable.
"""
