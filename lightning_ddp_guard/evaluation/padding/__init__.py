"""The *padding* is the samples that a ``DistributedSampler`` repeats to give every rank equally many.

``requirements`` finds out whether the script relies on it, and ``plan`` decides for each loader and takes it out.
"""
