"""The guard on other base classes."""
