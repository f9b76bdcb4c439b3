"""The table of libraries that reach for the internet. To cover another, add a row here and one in docs/offline.md.

A switch that throws the user's data away, such as ``OTEL_SDK_DISABLED`` or ``WANDB_MODE=disabled``, does not belong.
"""

from typing import NamedTuple

from lightning_ddp_guard.offline.switches.servers import Server


class Switch(NamedTuple):
    """An environment variable, and the value that keeps a library off the network."""

    variable: str
    value: str
    read_on_import_of: str = ""  # once this module is imported, the switch comes too late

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


SERVICES = (
    Service(
        "wandb",
        telemetry=(Switch("WANDB_ERROR_REPORTING", "false", "wandb"),),
        offline=(Switch("WANDB_MODE", "offline"),),
        server=Server(
            "WANDB_BASE_URL",
            files=("wandb/settings", "$WANDB_CONFIG_DIR/settings", "~/.config/wandb/settings"),
            key="base_url",
            default="https://api.wandb.ai",
        ),
        configured_by=("WANDB_API_KEY", "WANDB_PROJECT"),
        upload="wandb sync wandb/offline-run-*",
    ),
    Service(
        "huggingface_hub",
        telemetry=(Switch("HF_HUB_DISABLE_TELEMETRY", "1", "huggingface_hub"),),
        offline=(
            Switch("HF_HUB_OFFLINE", "1", "huggingface_hub"),
            Switch("HF_DATASETS_OFFLINE", "1", "datasets.config"),
        ),
        server=Server("HF_ENDPOINT", default="https://huggingface.co"),
        configured_by=("HF_TOKEN",),
        import_is_use=False,
    ),
    Service(
        "comet_ml",
        telemetry=(Switch("COMET_ERROR_TRACKING_ENABLE", "false", "comet_ml"),),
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
        offline=(Switch("CLEARML_OFFLINE_MODE", "1", "clearml"),),
        server=Server(
            "CLEARML_API_HOST",
            files=("$CLEARML_CONFIG_FILE", "~/clearml.conf"),
            key="api_server",
            default="https://api.clear.ml",
        ),
        configured_by=("CLEARML_API_ACCESS_KEY",),
        upload="clearml-task --import-offline-session SESSION.zip",
    ),
    # MLflow has no offline queue, so its tracking URI is left alone. It takes "true" but not "1".
    Service("mlflow", (Switch("MLFLOW_DISABLE_TELEMETRY", "true"), Switch("DO_NOT_TRACK", "true"))),
    Service("ray", (Switch("RAY_USAGE_STATS_ENABLED", "0"),)),
    Service("gradio", (Switch("GRADIO_ANALYTICS_ENABLED", "False"),)),
    Service("albumentations", (Switch("NO_ALBUMENTATIONS_UPDATE", "1", "albumentations"),)),
    Service("ultralytics", offline=(Switch("YOLO_OFFLINE", "true", "ultralytics"),)),
    Service("lightning_sdk", (Switch("LIGHTNING_DISABLE_VERSION_CHECK", "1", "lightning_sdk"),)),
)

SWITCHES = {switch.variable: switch for service in SERVICES for switch in (*service.telemetry, *service.offline)}
