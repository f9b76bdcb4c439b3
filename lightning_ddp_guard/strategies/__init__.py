"""The guarded strategies: thin classes, and the one adapter that tells a Guard where Lightning is.

Importing this package chooses neither of Lightning's class trees.
"""
