"""Finds environment variables of LibreChat's own worker, which Workbridge ignores."""

import os
from collections.abc import Iterator

from workbridge.settings import list_settings
from workbridge.worker.sandbox.backends.checks import Finding
from workbridge.worker.settings import WorkerSettings

_PREFIX = "LIBRECHAT_CODE_"
_REPLACEMENTS = {
    "URL": "`workbridge pair` stores the gateway's URL",
    "WORKER_TOKEN": "`workbridge pair` creates a key instead",
    "IDENTITY_FILE": "pair again; the key is kept in WORKBRIDGE_STATE_DIR",
    "COMMAND_SANDBOX": "see --sandbox",
}


def check_legacy_variables() -> Iterator[Finding]:
    """Report the names, never the values, which may be secrets."""
    settings = list_settings(WorkerSettings)
    supported_names = {name for setting in settings.values() for name in setting.env}
    for name in sorted(os.environ.keys() - supported_names):
        # This one is set for programs, and is not a setting.
        if name.startswith(_PREFIX) and name != "LIBRECHAT_CODE_DATA_DIR":
            suffix = name.removeprefix(_PREFIX)
            setting = settings.get(suffix.lower())
            advice = f"use --{setting.key}" if setting else "see `workbridge run --help`"
            advice = _REPLACEMENTS.get(suffix, advice)
            yield Finding("warning", "settings", f"{name} is ignored: {advice}.")
