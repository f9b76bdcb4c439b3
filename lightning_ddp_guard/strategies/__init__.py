"""GuardedDDP: tells the guard where Lightning is. Importing this package chooses no Lightning tree."""
