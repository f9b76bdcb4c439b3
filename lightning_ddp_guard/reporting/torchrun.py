"""torchrun's error file, from which it fills the summary that ends a failed job's log."""

import os
from datetime import datetime

from lightning_ddp_guard._deadlines import TIMING, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import Incident, if_known, join_known, name_site
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.records.wording import name_retry, printable
from lightning_ddp_guard.reporting.folder import write_record


def write_error_file(incident: Incident) -> None:
    """On every rank, since each has a file of its own. With no torchrun it does nothing."""
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    headline = f"ddp-guard: {incident.summary}   [{incident.kind}]"
    place = join_known(incident.where or f"stage {incident.stage}", name_site(incident.location))
    lines = headline, place, name_retry(incident.retry), if_known("The report is in the run {}.", incident.run)
    text = printable(redact(join_known(*lines, between="\n")))
    # torchrun takes the earliest failure for the root cause, and dates a killed rank by when it saw that.
    is_culprit = os.environ.get("RANK", "") in map(str, incident.culprits)
    verdict = datetime.fromisoformat(incident.time).timestamp()
    details = {"py_callstack": text, "timestamp": str(int(verdict if is_culprit else verdict + TIMING.exit))}
    record = {"message": {"message": text.partition("\n")[0], "extraInfo": details}}
    with tolerating(OSError, when="writing torchrun's error file"):
        within(TIMING.output, lambda: write_record(path, record))
