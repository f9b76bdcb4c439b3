"""The table of libraries that reach for the internet. To cover another, add a row here and one in docs/offline.md.

A switch that throws the user's data away, such as ``OTEL_SDK_DISABLED`` or ``WANDB_MODE=disabled``, does not belong.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Switch:
    variable: str
    value: str
    read_on_import_of: str = ""  # once this module is imported, the switch comes too late


@dataclass(frozen=True)
class Server:
    """Where a library finds the address of its server, in the order in which it looks."""

    variable: str = ""
    token: tuple[str, str] | None = None  # a variable that ends in base64 JSON, and the field with the address
    files: tuple[str, ...] = ()
    key: str = ""  # of the address in those files
    default: str = ""


@dataclass(frozen=True)
class Service:
    name: str
    module: str
    telemetry: tuple[Switch, ...] = ()  # the vendor's own reports: always switched off
    offline: tuple[Switch, ...] = ()  # what the user wants from the server: switched unless it can be reached
    server: Server = Server()
    configured_by: tuple[str, ...] = ()  # variables that show that the job uses the server
    import_is_use: bool = True  # false for a library that others import whether or not the job needs it
    upload: str = ""


SERVICES = (
    Service(
        "wandb",
        "wandb",
        telemetry=(Switch("WANDB_ERROR_REPORTING", "false", "wandb"),),
        offline=(Switch("WANDB_MODE", "offline"),),
        server=Server(
            "WANDB_BASE_URL",
            files=("wandb/settings", "$WANDB_CONFIG_DIR/settings", "~/.config/wandb/settings"),
            key="base_url",
            default="https://api.wandb.ai",
        ),
        configured_by=("WANDB_BASE_URL", "WANDB_API_KEY", "WANDB_PROJECT"),
        upload="wandb sync wandb/offline-run-*",
    ),
    Service(
        "Hugging Face",
        "huggingface_hub",
        telemetry=(Switch("HF_HUB_DISABLE_TELEMETRY", "1", "huggingface_hub"),),
        offline=(
            Switch("HF_HUB_OFFLINE", "1", "huggingface_hub"),
            Switch("HF_DATASETS_OFFLINE", "1", "datasets.config"),
        ),
        server=Server("HF_ENDPOINT", default="https://huggingface.co"),
        configured_by=("HF_ENDPOINT", "HF_TOKEN"),
        import_is_use=False,
    ),
    Service(
        "Comet",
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
        configured_by=("COMET_URL_OVERRIDE", "COMET_API_KEY"),
        upload="comet upload .cometml-runs/*.zip",
    ),
    Service(
        "Neptune",
        "neptune",
        offline=(Switch("NEPTUNE_MODE", "offline"),),
        server=Server(token=("NEPTUNE_API_TOKEN", "api_address"), default="https://app.neptune.ai"),
        configured_by=("NEPTUNE_API_TOKEN",),
        upload="neptune sync",
    ),
    Service(
        "ClearML",
        "clearml",
        offline=(Switch("CLEARML_OFFLINE_MODE", "1", "clearml"),),
        server=Server(
            "CLEARML_API_HOST",
            files=("$CLEARML_CONFIG_FILE", "~/clearml.conf"),
            key="api_server",
            default="https://api.clear.ml",
        ),
        configured_by=("CLEARML_API_HOST", "CLEARML_API_ACCESS_KEY"),
        upload="clearml-task --import-offline-session SESSION.zip",
    ),
    # MLflow has no offline queue, so its tracking URI is left alone. It takes "true" but not "1".
    Service("MLflow", "mlflow", (Switch("MLFLOW_DISABLE_TELEMETRY", "true"), Switch("DO_NOT_TRACK", "true"))),
    Service("Ray", "ray", (Switch("RAY_USAGE_STATS_ENABLED", "0"),)),
    Service("gradio", "gradio", (Switch("GRADIO_ANALYTICS_ENABLED", "False"),)),
    Service("albumentations", "albumentations", (Switch("NO_ALBUMENTATIONS_UPDATE", "1", "albumentations"),)),
    Service("ultralytics", "ultralytics", offline=(Switch("YOLO_OFFLINE", "true", "ultralytics"),)),
    Service("lightning-sdk", "lightning_sdk", (Switch("LIGHTNING_DISABLE_VERSION_CHECK", "1", "lightning_sdk"),)),
)

SWITCHES = {switch.variable: switch for service in SERVICES for switch in (*service.telemetry, *service.offline)}
