"""ValSyncCheck: audits each evaluation pass and, under GuardedDDP, makes it give the one-process number."""

from types import ModuleType

from lightning_ddp_guard.callbacks.mixin import ValSyncMixin
from lightning_ddp_guard.compat.lightning.trees import in_each_tree


class ValSyncCheck(ValSyncMixin):
    """Make validation and testing on any number of ranks give the number that one process gives, or say why not.

    With ``GuardedDDP`` it syncs logged values and torchmetrics by name, withholds the sampler's padding, and lets
    uneven shards run to their end. Under another strategy, or on one device, it only audits. What it finds is a
    ``GuardWarning`` on rank 0, once per Trainer call. ``report`` holds the last pass's counts and findings.

    Args:
        repair: ``False`` audits and changes no number.
        padding: What becomes of the samples that a ``DistributedSampler`` repeats. ``"auto"`` withholds them unless the
            script appears to need equal batches; ``"keep"`` never does, and ``"drop"`` always does.
        strict: Stop the job at a finding that was not repaired.
        ignore: Codes of findings to silence, such as ``["uneven-batches"]``.

    """


def _derive_from(module: ModuleType) -> None:
    ValSyncCheck.__bases__ += (module.Callback,)


# Callback holds only empty hooks, so one class can be a Callback of whichever trees the program imports.
in_each_tree("callbacks.callback", _derive_from)
