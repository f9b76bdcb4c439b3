from lightning_ddp_guard.cli import main

main()
