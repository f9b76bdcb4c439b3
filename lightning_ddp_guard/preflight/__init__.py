"""Everything before the first collective.

``checks`` looks at one process: its launcher's variables and its GPUs. ``network`` knows the interfaces
and ports that the backend will use. ``rollcall`` brings the ranks together, has the hosts probe each other, and stops
the job if it cannot start. ``doctor`` runs all of it with no training script.
"""
