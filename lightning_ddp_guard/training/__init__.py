"""The work of ``TrainSyncCheck``: uneven streams, skipped batches, non-finite losses and slow ranks.

After its forward each rank puts a row of numbers into the *step exchange*, the one collective that a step gains. From
it every rank knows which ranks had a batch, which have another, and what their losses, timings and logged values were.
So all reach the same decisions and findings with no further talk.

``checker`` follows a ``fit``. ``fetcher`` keeps a rank in the epoch after its data has ended, ``steps`` has it send
zero gradients, and ``catch_up`` gives it what the steps changed. ``lockstep`` tells when that cannot work.
``batch_weights`` applies the user's ``batch_size_fn``, and ``non_finite`` keeps a NaN from the weights.
``lost_gradients`` follows what a step gathers. ``pace`` and ``rules`` are pure.
"""
