"""The audit of a pass's data: was every sample scored, once, and from the same dataset on every rank?"""
