"""Watch over ``init_process_group``, which blocks in C++ where no exception can reach it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard.preflight import ports, verdicts
from lightning_ddp_guard.preflight.clock import GRACE_S, after
from lightning_ddp_guard.preflight.line import LineError
from lightning_ddp_guard.preflight.records import Member, parse, startup_incident
from lightning_ddp_guard.preflight.rollcall import RollCall
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.reporting.terminal import flush

_POLL_S = 0.5
_CENSUS_S = 2.0  # the ranks were let go together, so they all find the wait too long within this time

Explainer = Callable[[Exception], Incident | None]


@contextlib.contextmanager
def forming(call: RollCall, explain: Explainer = lambda error: None) -> Iterator[None]:
    """Make the process group in this block, after ``call.run()``. ``explain`` may know the cause of an error."""
    watch = _Watch(call)
    try:
        yield
    except Exception as error:
        watch.end()
        incident = watch.verdict or watch.fail(error, ports.exhaustion(call.seat, call.me.host) or explain(error))
        if incident is None:
            raise
        raise GuardError(incident) from error
    finally:
        watch.end()
    if watch.verdict:
        raise GuardError(watch.verdict)
    watch.formed()


class _Watch:
    def __init__(self, call: RollCall) -> None:
        self._call, self._line, self._round = call, call.line, call.round
        self.verdict: Incident | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ddp-guard-forming", daemon=True)
        if self._round:
            self._thread.start()

    def end(self) -> None:
        self._ended.set()
        if self._round:
            self._thread.join()

    def formed(self) -> None:
        with self._line.briefly(_CENSUS_S):
            self._line.post(f"{self._round}/formed", str(self._call.seat.rank))

    def fail(self, error: Exception, cause: Incident | None) -> Incident | None:
        """Tell the ranks that wait for this one. An error that nobody can explain stays the script's to catch."""
        me = self._call.me
        with self._line.briefly(_CENSUS_S):
            if told := self._line.get(f"{self._round}/explained"):
                cause = parse(Incident, told)
            elif cause is None:
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                summary = f"rank {me.rank} ({me.host}) could not make the process group: {reason}"
                raised = startup_incident([me.rank], summary, "Its log has the traceback.", members=[me])
                self._line.post(f"{self._round}/raised", encode(raised))
        return cause and self._announce(cause)

    def _announce(self, incident: Incident) -> Incident:
        is_new = not incident.run
        for_node = self._call.speaks_for_node()
        incident = self._call.voice.report(
            self._call.with_ranks(incident), for_node=for_node, for_job=is_new and for_node
        )
        if is_new and self._round:
            with self._line.briefly(_CENSUS_S):
                self._line.set({f"{self._round}/explained": encode(incident)})
            time.sleep(3 * _POLL_S)  # the store may be this process's
        return incident

    def _watch(self) -> None:
        if (incident := self._await_fault()) and not self._ended.is_set():
            self.verdict = self._announce(incident)
            if not self._ended.wait(_CENSUS_S):
                flush()
                os._exit(1)

    def _await_fault(self) -> Incident | None:
        clock, start, warned = self._call.clock, time.monotonic(), False
        while not self._ended.wait(_POLL_S):
            waited = time.monotonic() - start
            if incident := self._news():
                return incident
            if waited > clock.limit:
                return after(self._census("limit"), waited)
            if waited > clock.warn_after and not warned:
                warned, incident = True, after(self._census("warning"), waited)
                if not self._ended.is_set():
                    clock.warn(incident)
        return None

    def _news(self) -> Incident | None:
        doomed = None
        with self._line.briefly(_CENSUS_S):
            try:
                if told := self._line.get(f"{self._round}/explained"):
                    return parse(Incident, told)
                if raised := self._line.read(f"{self._round}/raised"):
                    doomed = parse(Incident, raised[0])
            except LineError as error:
                if error.refused:  # closed, not merely slow
                    doomed = verdicts.master_silent(self._call.seat, self._call.me, "left before the ranks connected")
        # The backend may yet raise by itself, as it does when the same error strikes every rank.
        return None if doomed is None or self._ended.wait(GRACE_S) else doomed

    def _census(self, occasion: str) -> Incident:
        seat = self._call.seat
        with self._line.briefly(3 * _CENSUS_S):
            self._line.post(f"{self._round}/{occasion}", str(seat.rank))
            self._ended.wait(_CENSUS_S)
            if told := self._line.get(f"{self._round}/explained"):
                return parse(Incident, told)
            alive = {int(rank) for key in (occasion, "formed") for rank in self._line.read(f"{self._round}/{key}")}
            members = [parse(Member, line) for line in self._line.read(f"{self._round}/members")]
            return verdicts.not_formed(seat, members[: seat.world_size], alive)
        return verdicts.master_silent(seat, self._call.me, "does not answer")
