import dataclasses

from lightning_ddp_guard.records.incident import Incident, Location
from lightning_ddp_guard.records.state import Frame, RankState
from lightning_ddp_guard.reporting.sentry import to_event
from tests.offline.island import Attempts
from tests.offline.sentry_server import events
from tests.offline.test_routing import with_a_server

STACK = (Frame("/lib/loops.py", 9, "run"), Frame("/jobs/1/train.py", 41, "validation_step", "compute()", user=True))
RANKS = (RankState(0, stack=STACK[:1]), RankState(1, stack=STACK))
INCIDENT = Incident("mismatch", [1], "validation", "rank 1 is alone", "Fix it.", Location(STACK[1].file, 41), RANKS)

REPORT = """
    import os, sys
    from lightning_ddp_guard import GuardError
    from lightning_ddp_guard import go_offline
    from lightning_ddp_guard.records.incident import Incident
    from lightning_ddp_guard.reporting.sentry import mute_echoes
    from lightning_ddp_guard.reporting import events
    {setup}
    incident = Incident("stall", [1], "data", "rank 1 is stuck", "Look.")
    events.emit(events.of_incident(incident), "run", show=False)
    events.flush(60)
    {ending}
"""


def test_events_are_grouped_by_kind_and_line_alone():
    def group(**changes):
        return to_event(dataclasses.replace(INCIDENT, **changes))["fingerprint"]

    assert group() == group(culprits=[0], summary="other", run="later", location=Location("/jobs/2/train.py", 41))
    others = [group(kind="stall"), group(location=Location("train.py", 42)), group(location=Location("data.py", 41))]
    others += [group(location=None), group(location=None, stage="data")]
    assert len({tuple(one) for one in (group(), *others)}) == 6


def test_the_event_has_the_culprits_stack():
    event = to_event(INCIDENT)
    frames = event["exception"]["values"][0]["stacktrace"]["frames"]
    assert [(frame["lineno"], frame["in_app"]) for frame in frames] == [(9, False), (41, True)]
    assert event["tags"]["ddp_guard.culprits"] == "rank 1"


def test_the_event_is_delivered_before_a_hard_exit(island, tmp_path):
    setup = "import sentry_sdk; sentry_sdk.init(sys.argv[1], _experiments={'transport_compression_algo': 'gzip'})"
    (accepted, _), _ = island.call(with_a_server, REPORT.format(setup=setup, ending="os._exit(0)"), tmp_path)
    assert accepted == ["rank 1 is stuck"]


def test_offline_it_is_spooled_and_the_guard_error_adds_no_second_event(island, tmp_path, spool):
    source = REPORT.format(
        setup="go_offline(); import sentry_sdk; sentry_sdk.init('https://key@a.test/1')",
        ending="mute_echoes(); sentry_sdk.capture_exception(KeyError()); raise GuardError(incident)",
    )
    run = island.python(source, tmp_path, check=False)
    assert [event["exception"]["values"][0]["type"] for event in events(spool)] == ["ddp-guard stall", "KeyError"]
    assert events(spool)[0]["fingerprint"] == ["ddp-guard", "stall", "stage data"]
    assert run.attempts == Attempts()


def test_nothing_is_sent_unless_the_user_set_up_sentry(island, tmp_path):
    cases = {
        "": "assert 'sentry_sdk' not in sys.modules and 'torch' not in sys.modules",
        "import sentry_sdk; private = sentry_sdk.Client('https://key@a.test/1')": "private.flush(30)",
        "import sentry_sdk; sentry_sdk.init('https://key@o151352.ingest.sentry.io/5288891')": "",
    }
    for setup, ending in cases.items():
        run = island.python(REPORT.format(setup=setup, ending=ending), tmp_path, {"SENTRY_DSN": "https://k@b.test/1"})
        assert (run.attempts, run.err) == (Attempts(), "")


def test_sentrys_logging_integration_adds_no_second_event_and_keeps_the_others_as_breadcrumbs(island, tmp_path, spool):
    setup = (
        "go_offline(); import logging, sentry_sdk; from sentry_sdk.integrations.logging import LoggingIntegration; "
        "sentry_sdk.init('https://key@a.test/1', integrations=[LoggingIntegration(event_level=logging.WARNING)]); "
        "events.emit(events.of_cleared_stall([1], 70), 'run'); events.flush(60)"
    )
    island.python(REPORT.format(setup=setup, ending="logging.error('their own')"), tmp_path)
    ours, theirs = events(spool)
    assert (ours["message"], theirs["logentry"]["message"]) == ("rank 1 is stuck", "their own")
    assert "the stall has cleared" in ours["breadcrumbs"]["values"][0]["message"]


def test_a_client_gets_no_secret_and_no_more_than_its_settings_allow(island, tmp_path, spool):
    source = """
        import dataclasses, sentry_sdk
        from lightning_ddp_guard import go_offline
        from lightning_ddp_guard.records import Frame, Incident, RankState
        from lightning_ddp_guard.reporting import events
        go_offline()
        no_source = {"include_source_context": False}
        if sentry_sdk.VERSION >= "3":
            no_source = {"data_collection": {"frame_context_lines": 0}}
        else:  # the first releases of 1.x lack the setting
            sentry_sdk.consts.DEFAULT_OPTIONS.setdefault("include_source_context", True)
        edit = lambda crumb, hint: None if "rank 3" in crumb["message"] else crumb
        sentry_sdk.init("https://key@a.test/1", max_breadcrumbs=1, before_breadcrumb=edit, **no_source)
        for rank in (1, 2, 3):
            events.emit(events.of_cleared_stall([rank], 70), "run")
        ranks = (RankState(1, stack=(Frame("a.py", 1, "f", "own_source()", user=True),)),)
        events.emit(events.of_incident(Incident("stall", [1], "data", "ftp://a:hush@b", "", ranks=ranks)), "run")
        events.flush(60)
    """
    island.python(source, tmp_path)
    (event,) = events(spool)
    assert (event["message"], "hush" in str(event), "own_source" in str(event)) == ("ftp://a:***@b", False, False)
    assert ["rank 2" in crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [True]
