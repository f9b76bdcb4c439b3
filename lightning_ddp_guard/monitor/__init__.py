"""The guard of a running job. It knows torch.distributed, and nothing of Lightning.

``guard.Guard`` is the one object that the rest of the package talks to. Behind it, data runs one way::

    collective -> journal -> gate -> backend
                     |
         watchdog -> rank states -> diagnose -> Incident -> shutdown -> report, rescue, exit
"""
