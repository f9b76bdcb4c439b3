"""The checks that one process can make by itself: its launcher's variables, its GPUs and its versions."""
