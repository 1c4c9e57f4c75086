"""Describes the worker's installation and machine, for the gateway's fleet view."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from workbridge.disk import get_free_bytes
from workbridge.protocol.link.offer import MAX_LABEL_LENGTH, MachineInfo, Offer
from workbridge.version import VERSION

LOW_DISK_SPACE_BYTES = 2**30


@cache
def _describe_machine() -> MachineInfo:
    uname = os.uname()
    system = f"{uname.sysname} {uname.release} {uname.machine}"
    labels = (VERSION, uname.nodename, system)
    return MachineInfo(
        *(os.fsencode(label).decode(errors="replace")[:MAX_LABEL_LENGTH] for label in labels)
    )


def add_machine_info(offer: Offer, state_directory: Path) -> Offer:
    """Return `offer` with `machine`, and with the `low_disk_space` of `state_directory`."""
    offer = replace(offer, machine=_describe_machine())
    with suppress(OSError):  # A deleted `state_directory` must not close the link.
        free_bytes = get_free_bytes(state_directory)
        if free_bytes is not None and free_bytes < LOW_DISK_SPACE_BYTES:
            return replace(offer, low_disk_space=True)
    return offer
