"""How a verdict reaches the user: terminal text, JSON, HTML and the report folder. It needs no torch.

A job uses ``publishing``, which prints ``message`` through ``terminal`` and writes into ``folder``. The command line
finds what was written with ``runs``, and shows it with ``fulltext``, ``status``, ``verdicts`` or ``page``.
"""
