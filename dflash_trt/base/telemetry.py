"""Keeping the libraries that we use from reporting to their makers."""

import os
import sys

_OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # which Transformers obeys too
    "HF_XET_TELEMETRY_ENABLED": "0",  # older hub clients do not pass their own setting on to it
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # of `datasets`
}


def switch_off_telemetry() -> None:
    """Opt out for this process and those that it starts, except where the user has set a library's variable."""
    unset = {name: value for name, value in _OPT_OUTS.items() if not os.environ.get(name)}
    os.environ.update(unset)
    # A library reads its variable only as it is imported.
    if "ORT_DISABLE_TELEMETRY" in unset and (onnxruntime := sys.modules.get("onnxruntime")):
        onnxruntime.disable_telemetry_events()
    if "HF_HUB_DISABLE_TELEMETRY" in unset and (hub := sys.modules.get("huggingface_hub.constants")):
        vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True
    if "HF_UPDATE_DOWNLOAD_COUNTS" in unset and (datasets := sys.modules.get("datasets.config")):
        vars(datasets)["HF_UPDATE_DOWNLOAD_COUNTS"] = False
