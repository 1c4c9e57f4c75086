"""Advice for the owner of a machine on which the bubblewrap backend does not start."""

import errno
import os
import sys
from pathlib import Path

_OPT_OUT = "In a disposable VM or container, `--sandbox none` runs commands without a sandbox."
_APPARMOR_SYSCTL = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_GROUP_MAP = Path("/proc/self/gid_map")
_APPARMOR_FIX = """\
AppArmor restricts bubblewrap's user namespace, as Ubuntu does since 24.04. This lifts that for
the one program, instead of Ubuntu's own profile for it:

if [ -e /etc/apparmor.d/bwrap-userns-restrict ]; then
  sudo apparmor_parser -R /etc/apparmor.d/bwrap-userns-restrict
  sudo ln -sf /etc/apparmor.d/bwrap-userns-restrict /etc/apparmor.d/disable/
fi
sudo tee /etc/apparmor.d/workbridge-bwrap <<'EOF'
abi <abi/4.0>,
include <tunables/global>
profile workbridge-bwrap {program} flags=(unconfined) {{
  userns,
}}
EOF
sudo apparmor_parser -r /etc/apparmor.d/workbridge-bwrap
"""
_NAMESPACE_FIX = (
    "Bubblewrap needs user namespaces. Check that `sysctl user.max_user_namespaces` is above 0, "
    "and `sysctl kernel.unprivileged_userns_clone`, if it exists, is 1. A Docker container needs "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined`."
)
_UNMAPPED_GROUP_FIX = (
    "The worker runs in a user namespace that does not map its group, so the kernel lets it create "
    "no other. Map the group too, as with `unshare --map-group`."
)
_INSTALL_FIX = "Install bubblewrap: `sudo apt install bubblewrap`, `sudo dnf install bubblewrap`."
_PROGRAM_FIX = (
    "Check that `bash` and the worker's Python are complete and executable. If either loads files "
    "from outside its installation, pass their directory with `--allow-read`."
)


def describe_missing_program() -> str:
    if sys.platform != "linux":
        return f"The sandbox needs Linux or WSL2: run the worker in a Linux VM. {_OPT_OUT}"
    return f"`bwrap` is not on the worker's PATH. {_INSTALL_FIX} {_OPT_OUT}"


def suggest_fix(program: str, error_message: str) -> str:
    """`program` is the path of `bwrap`, and `error_message` the reason that it did not start."""
    return f"{_select_fix(program, error_message)}\n{_OPT_OUT}"


def _select_fix(program: str, error_message: str) -> str:
    if any(pattern in error_message for pattern in ("execvp", "bash")):
        return _PROGRAM_FIX
    if "namespace" in error_message and not _is_group_mapped():
        return _UNMAPPED_GROUP_FIX
    is_denied = any(os.strerror(number) in error_message for number in (errno.EPERM, errno.EACCES))
    is_restricted = _APPARMOR_SYSCTL.exists() and _APPARMOR_SYSCTL.read_text().strip() == "1"
    if (
        "RTM_NEWADDR" in error_message
        or "uid map" in error_message
        or (is_denied and is_restricted)
    ):
        return _APPARMOR_FIX.format(program=os.path.realpath(program))
    if os.strerror(errno.ENOSYS) in error_message:
        return "The sandbox needs Linux 5.14 or later; on Windows, WSL2."
    if is_denied or "namespace" in error_message:
        return _NAMESPACE_FIX
    if "bwrap" in error_message:
        return f"Check that {program} is a working bubblewrap. {_INSTALL_FIX}"
    return _PROGRAM_FIX


def _is_group_mapped() -> bool:
    if not _GROUP_MAP.exists():  # the kernel has no user namespaces
        return True
    ranges = (map(int, line.split()) for line in _GROUP_MAP.read_text().splitlines())
    return any(first <= os.getegid() < first + count for first, _, count in ranges)
