"""The thread on each rank that keeps its heartbeat, collects the ranks' states and has them diagnosed."""
