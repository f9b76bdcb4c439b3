"""How a verdict reaches the user: terminal text, JSON, HTML and the report folder. It needs no torch.

A job tells its owner through ``events``, and writes its report with ``publishing``. The command line finds what was
written with ``runs``, and shows it with ``fulltext``, ``status``, ``verdicts`` or ``page``.
"""
