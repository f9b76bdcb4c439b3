"""``resume=True``: a restarted job finds its last sound checkpoint, and goes on as if it had never stopped.

Which checkpoint: ``job`` says what makes two runs the same job, ``index`` lists that job's checkpoints, ``files``
looks whether one is whole, and ``choice`` picks. Where in it: ``points`` notes each place from which training could go
on, and ``restoring`` returns there. ``resumer`` ties them to one ``fit``.
"""
