"""``python -m lightning_ddp_guard.cli``, for where ``ddp-guard`` is not on the path."""

from lightning_ddp_guard.cli import main

main()
