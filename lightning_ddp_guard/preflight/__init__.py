"""Everything before the first collective: launcher settings, GPUs, the roll call, interfaces and ports."""
