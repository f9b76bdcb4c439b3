"""GuardedDDP for ``lightning.pytorch``."""

from lightning.pytorch.strategies import DDPStrategy

from lightning_ddp_guard.strategies.guarded import GuardedStrategy


class GuardedDDP(GuardedStrategy, DDPStrategy):
    """``DDPStrategy`` that stops a hang within seconds and names the rank and line at fault. It changes no number.

    Every ``DDPStrategy`` argument works too. Each argument below that is left out is read from the variable
    ``DDP_GUARD_<ARGUMENT>``. Durations are seconds, a ``timedelta``, or text such as ``"5m"``.

    Args:
        stage_timeouts: The longest that a rank may go without progress, per stage, such as
            ``{"validation": 120, "data": "5m"}``; or ``"auto"`` to learn the limits from the run. A stage that is left
            out has ``timeout`` as its limit, and only while another rank is kept waiting.
        warn_after: Explain a stall after this long, without stopping anything. The default is 60 seconds.
        report_dir: Where incidents go. The default is ``<default_root_dir>/ddp_guard``.
        rescue: Write ``rescue.ckpt`` at an incident. The default follows the Trainer's ``enable_checkpointing``.
        offline: ``True`` on a cloud with no internet, or ``"auto"`` to find out. The default is ``False``.
        port_range: The only ports on which gloo and NCCL may listen, such as ``(20000, 20100)``.
        resume: Continue this job's unfinished run in a ``fit`` whose ``ckpt_path`` is unset or ``"last"``, exactly
            where it stopped. The default is ``False``.
        notify: Apprise URLs, such as ``"ntfy://my-topic"``, that are told of stalls, incidents, resumes and
            pre-emptions. It needs the extra ``notify``. The default is none.

    """
