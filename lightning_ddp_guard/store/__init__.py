"""The job's key-value store: one client with deadlines, and one rendezvous, for the start-up checks and the monitor."""
