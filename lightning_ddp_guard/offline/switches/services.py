"""The table of libraries that reach for the internet. To cover another, add a row here and one in docs/offline.md.

A switch that throws the user's data away, such as ``OTEL_SDK_DISABLED`` or ``WANDB_MODE=disabled``, does not belong.
"""

import base64
import json
import os
import re
from importlib.machinery import PathFinder
from typing import NamedTuple

from lightning_ddp_guard.offline.hosts import origin


class Server(NamedTuple):
    """Where a library finds the address of its server, in the order in which it looks. It is not imported to ask."""

    variable: str = ""
    token: tuple[str, str] = ("", "")  # a variable that ends in base64 JSON, and the field with the address
    files: tuple[str, ...] = ()
    key: str = ""  # of the address in those files
    default: str = ""
    default_in: tuple[str, str] = ("", "")  # a source file of releases that have another, and the constant's name

    def locate(self) -> str:
        """The origin of the server, or an empty string if the library has none."""
        in_files = [_from_file(os.path.expanduser(os.path.expandvars(path)), self.key) for path in self.files]
        addresses = [os.environ.get(self.variable, ""), _from_token(*self.token), *in_files]
        return next(filter(None, map(origin, addresses)), "") or self.public()

    def public(self) -> str:
        """The origin that the installed release uses unless it is told otherwise."""
        file, name = self.default_in
        spec = PathFinder.find_spec(file.partition("/")[0]) if file else None
        path = os.path.join(os.path.dirname(os.path.dirname(spec.origin)), file) if spec and spec.origin else ""
        return origin(_from_file(path, name)) or self.default


def _from_token(variable: str, field: str) -> str:
    """Neptune's token is base64 JSON. Comet's key may end in the same, after a star."""
    try:
        return str(json.loads(base64.urlsafe_b64decode(os.environ[variable].rpartition("*")[2] + "=="))[field])
    except (ValueError, LookupError, TypeError):
        return ""


def _from_file(path: str, key: str) -> str:
    """The value of ``key`` on a line that is no comment. One pattern serves INI, JSON and ClearML's HOCON."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            found = re.search(rf"""^[^#;\n]*\b{key}["']?\s*[=:]\s*["']?([^\s"',}}]+)""", file.read(), re.MULTILINE)
    except OSError:
        return ""
    return found[1] if found else ""


class Switch(NamedTuple):
    """An environment variable, and the value that keeps a library off the network.

    Many libraries copy theirs as they are imported. The other fields name attributes, as ``"module:attribute.path"``.
    """

    variable: str
    value: str
    copies: tuple[str, ...] = ()  # true while the switch is on. Releases may lack any but the first
    opposites: tuple[str, ...] = ()  # false while it is on
    too_late_once: tuple[str, str] = ("", "")  # this attribute is set, and what that means

    def __str__(self) -> str:
        return f"{self.variable}={self.value}"


class Service(NamedTuple):
    """One library, known by the ``module`` that a script imports."""

    module: str
    telemetry: tuple[Switch, ...] = ()  # the vendor's own reports: always switched off
    offline: tuple[Switch, ...] = ()  # what the user wants from the server: switched unless it can be reached
    server: Server = Server()
    configured_by: tuple[str, ...] = ()  # variables, besides the server's, that show that the job uses it
    import_is_use: bool = True  # false for a library that others import whether or not the job needs it
    upload: str = ""  # the command that uploads what it kept while offline


_HUB_COPIES = (
    "huggingface_hub.constants:HF_HUB_OFFLINE",
    "transformers.utils.hub:_is_offline_mode",  # before release 5
)
_CLEARML_COPIES = (  # those that Task.set_offline sets
    "clearml.backend_interface.base:InterfaceBase._offline_mode",
    "clearml.backend_api.session.session:Session._offline_mode",
)
_ULTRALYTICS_ONLINE = (
    "ultralytics.utils:ONLINE",
    "ultralytics.utils.checks:ONLINE",
    "ultralytics.utils.events:events.enabled",
)
_LIGHTNING_SDK_COPIES = ("lightning_sdk.helpers:_LIGHTNING_DISABLE_VERSION_CHECK",)
# The service is a process of its own, which takes the setting on its command line. Ending it would end its runs.
_WANDB_SERVICE = ("wandb.sdk.wandb_setup:_singleton._connection", "wandb's service has already started")
_CLEARML_TASK = ("clearml.task:Task._Task__main_task", "a ClearML task has already started")
_ALBUMENTATIONS_CHECK = ("albumentations:check_for_updates", "albumentations made its one request on import")

_CLEARML_FILES = ("$CLEARML_CONFIG_FILE", "~/clearml.conf")
_WANDB_FILES = ("wandb/settings", "$WANDB_CONFIG_DIR/settings", "~/.config/wandb/settings")
WANDB_SERVER = Server(
    "WANDB_BASE_URL",
    files=_WANDB_FILES,
    key="base_url",
    default="https://api.wandb.ai",
    default_in=("wandb/sdk/lib/urls.py", "DEFAULT_BASE_URL"),  # as in 0.32
)

SERVICES = (
    Service(
        "wandb",
        telemetry=(Switch("WANDB_ERROR_REPORTING", "false", too_late_once=_WANDB_SERVICE),),
        offline=(Switch("WANDB_MODE", "offline"),),
        server=WANDB_SERVER,
        configured_by=("WANDB_API_KEY", "WANDB_PROJECT"),
        upload="wandb sync wandb/offline-run-*",
    ),
    Service(
        "huggingface_hub",
        telemetry=(Switch("HF_HUB_DISABLE_TELEMETRY", "1", ("huggingface_hub.constants:HF_HUB_DISABLE_TELEMETRY",)),),
        offline=(
            Switch("HF_HUB_OFFLINE", "1", _HUB_COPIES),
            Switch(
                "HF_DATASETS_OFFLINE", "1", ("datasets.config:HF_DATASETS_OFFLINE", "datasets.config:HF_HUB_OFFLINE")
            ),
        ),
        server=Server("HF_ENDPOINT", default="https://huggingface.co"),
        configured_by=("HF_TOKEN",),
        import_is_use=False,
    ),
    Service(
        "comet_ml",
        telemetry=(Switch("COMET_ERROR_TRACKING_ENABLE", "false"),),  # read on import; Sentry's spool takes the rest
        offline=(Switch("COMET_START_ONLINE", "0"),),
        server=Server(
            "COMET_URL_OVERRIDE",
            token=("COMET_API_KEY", "baseUrl"),
            files=("$COMET_CONFIG", ".comet.config", "~/.comet.config"),
            key="url_override",
            default="https://www.comet.com",
        ),
        upload="comet upload .cometml-runs/*.zip",
    ),
    Service(
        "neptune",
        offline=(Switch("NEPTUNE_MODE", "offline"),),
        server=Server(token=("NEPTUNE_API_TOKEN", "api_address"), default="https://app.neptune.ai"),
        upload="neptune sync",
    ),
    Service(
        "clearml",
        offline=(Switch("CLEARML_OFFLINE_MODE", "1", _CLEARML_COPIES, too_late_once=_CLEARML_TASK),),
        server=Server("CLEARML_API_HOST", files=_CLEARML_FILES, key="api_server", default="https://api.clear.ml"),
        configured_by=("CLEARML_API_ACCESS_KEY",),
        upload="clearml-task --import-offline-session SESSION.zip",
    ),
    # MLflow has no offline queue, so its tracking URI is left alone. It takes "true" but not "1".
    Service("mlflow", (Switch("MLFLOW_DISABLE_TELEMETRY", "true"), Switch("DO_NOT_TRACK", "true"))),
    Service("ray", (Switch("RAY_USAGE_STATS_ENABLED", "0"),)),
    Service("gradio", (Switch("GRADIO_ANALYTICS_ENABLED", "False"),)),
    Service("albumentations", (Switch("NO_ALBUMENTATIONS_UPDATE", "1", too_late_once=_ALBUMENTATIONS_CHECK),)),
    Service("ultralytics", offline=(Switch("YOLO_OFFLINE", "true", opposites=_ULTRALYTICS_ONLINE),)),
    Service("lightning_sdk", (Switch("LIGHTNING_DISABLE_VERSION_CHECK", "1", _LIGHTNING_SDK_COPIES),)),
)

SWITCHES = {switch.variable: switch for service in SERVICES for switch in (*service.telemetry, *service.offline)}
