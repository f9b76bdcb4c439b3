"""Sentry has no offline mode, so the guard keeps its envelopes in a folder, the spool, and uploads them later.

    in the job:          a client's transport → routing → spool
    ddp-guard telemetry: spool → inventory → replay → the server

The modules here import sentry_sdk. A job therefore imports ``routing`` only once its own code has imported the SDK.
"""
