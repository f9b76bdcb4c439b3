"""The checks that one process can make by itself: its launcher's variables and its GPUs."""
