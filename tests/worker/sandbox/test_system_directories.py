"""A worker that runs as root, or in a user namespace, exposes no more than any other."""

import os
import sys
from pathlib import Path

from tests.worker.sandbox.machine import BROKEN, IS_ROOT
from workbridge.worker.sandbox.host.system_mounts import open_idmapped_tree

SETUP_SCRIPT = r"""
mkdir -p src/a/b/c/lib src/project src/shown; cd src
echo public > a/b/c/lib/public
umask 077
echo secret > a/b/c/lib/key; echo allowed > shown/key
mkdir -p a/private/bin; printf '#!/bin/sh\necho tool\n' > a/private/bin/tool; chmod +x a/*/bin/tool
"""


def start_worker_with_prefix(machine, prefix, *arguments, **settings):
    """Start a worker whose Python is run by the shell command `prefix`."""
    python = machine.home / "python"
    python.write_text(f'#!/bin/sh\nexec {prefix} {sys.executable} "$@"\n')
    python.chmod(0o755)
    return machine.start_worker(*arguments, python=python, **settings)


def test_a_worker_runs_in_a_user_namespace_that_maps_its_group(own_machine):
    worker = start_worker_with_prefix(own_machine, "unshare --map-user=1000 --map-group=1000")
    assert worker.get_output("id -u") == "1000\n"
    assert worker.filter_successful("test -w /proc/sys/kernel/core_pattern") == []


def test_an_unmapped_group_is_named_as_the_cause(own_machine):
    result = start_worker_with_prefix(own_machine, "unshare --map-user=1000").run("true")
    assert result.error == BROKEN and "--map-group" in result.text


if IS_ROOT:

    def test_roots_private_files_deep_in_usr_are_unreadable(own_machine):
        own_machine.run_script(SETUP_SCRIPT, own_machine.directory)
        # The worker gets its own /usr/src, and shared mounts as on a host.
        script = (
            f'mount --bind {own_machine.directory}/src /usr/src; mount --make-rshared /; exec "$@"'
        )
        worker = start_worker_with_prefix(
            own_machine,
            f"unshare --mount sh -ec '{script}' sh",
            {"PATH": f"/usr/src/a/private/bin:{own_machine.environment['PATH']}"},
            allow_read=["/usr/src/shown"],
        )
        worker.workdir["root"] = "/usr/src/project"
        stdout = worker.get_output("cat ../a/b/c/lib/public ../shown/key; tool; touch new")
        assert stdout == "public\nallowed\ntool\n"
        assert worker.filter_successful("touch ../a/new") == []
        assert Path(f"/proc/{worker.process.pid}/mounts").read_text().count(" /usr/src") == 1
        if tree := open_idmapped_tree("/usr"):  # a container's overlayfs has no support
            os.close(tree)
        is_readable = bool(worker.filter_successful("cat ../a/b/c/lib/key"))
        assert is_readable == (tree is None)
