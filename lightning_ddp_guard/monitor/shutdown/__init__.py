"""Stopping a job: report, rescue, release, exit. ``machine`` decides, ``executor`` runs, and the rest is the doing."""
