"""The project's main promises, each one short test with the device as a parameter.

The everyday tests run them on the CPU with gloo. `python dev.py gpu` runs them on CUDA with NCCL, and prints a table.
"""
