"""SecureT2I on Ray and MLflow.

Import this package before Ray, MLflow and huggingface_hub: it sets defaults for their telemetry
and logging variables, which they read on import. It never replaces a variable that is set."""

import os

_DISABLE_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_LIBRARY_DEFAULTS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "HF_HUB_VERBOSITY": "error",
    # Huge pages for torch's large tensors. Page faults otherwise take a quarter of an encode.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def is_embedded() -> bool:
    """Return whether `RAY_ADDRESS` names no cluster, so that a command starts its own Ray."""
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


os.environ.update(_DISABLE_TELEMETRY | _LIBRARY_DEFAULTS | os.environ)
