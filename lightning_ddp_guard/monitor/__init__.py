"""Intercept, journal, gate and watchdog: the guard of one process. Uses torch, but no Lightning."""
