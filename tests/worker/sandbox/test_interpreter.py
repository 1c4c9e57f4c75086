"""The sandbox works wherever the worker's Python is installed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import pytest

import workbridge
from tests.worker.sandbox.machine import IS_ROOT, NOBODY, Machine, build_user_switch_prefix

# An account of `Machine`, and the user who owns the Python installation.
INSTALLATIONS = [("self", os.geteuid())]
if IS_ROOT:
    INSTALLATIONS += [("ordinary", NOBODY), ("root-in-a-users-repository", 0), ("self", NOBODY)]

DOCTOR_SCRIPT = "from workbridge.cli import main; main(['doctor', '--json'])"


def install_private_python(directory, owner):
    """Copy this Python to where only `owner` can read it, and return a `--copies` venv's Python."""
    prefix, stdlib = directory / "python", Path(sysconfig.get_path("stdlib"))
    excluded = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-*")
    library_directory = prefix / stdlib.parent.name
    shutil.copytree(stdlib, library_directory / stdlib.name, ignore=excluded)
    for library in stdlib.parent.glob("*.so*"):
        shutil.copy(library, library_directory, follow_symlinks=False)
    (prefix / "bin").mkdir()
    shutil.copy(sys._base_executable, prefix / "bin/python3")
    (directory / "current").symlink_to("python")
    venv = directory / "venv"
    arguments = ["-m", "venv", "--copies", "--without-pip", venv]
    subprocess.run([directory / "current/bin/python3", *arguments], check=True)
    # A copied executable looks for its shared libraries relative to itself.
    for library in library_directory.glob("*.so*"):
        (venv / "lib" / library.name).symlink_to(library)
    subprocess.run(["chmod", "-R", "go-rwx", directory], check=True)
    subprocess.run(["chown", "-R", str(owner), directory], check=True)
    return venv / "bin/python3"


@pytest.mark.parametrize(("account", "owner"), INSTALLATIONS)
def test_commands_run_with_a_private_python_in_the_home_directory(account, owner):
    with closing(Machine(account)) as machine:
        python = install_private_python(machine.home / ".tools", owner)
        packages = [sysconfig.get_path("purelib"), str(Path(workbridge.__path__[0]).parent)]
        environment = {"PYTHONPATH": os.pathsep.join(packages)}
        worker = machine.start_worker(environment, python=python)
        assert worker.wait_for_result(worker.send_request("probe")).error is None
        assert worker.get_output("echo first") == "first\n"
        assert worker.get_output("echo second") == "second\n"
        zygote = worker.process.children(recursive=True)[1]
        assert zygote.cmdline()[0] == str(machine.home / ".tools/python/bin/python3")

        # Programs need that Python too, so doctor fails if the commands' user cannot read it.
        doctor = subprocess.run(
            [*build_user_switch_prefix(machine.worker_user), python, "-c", DOCTOR_SCRIPT],
            cwd=machine.root,
            env=machine.environment | environment,
            stdout=subprocess.PIPE,
        )
        findings = {finding["topic"]: finding for finding in json.loads(doctor.stdout)["findings"]}
        finding = findings["workspace project"]
        if owner == machine.root.stat().st_uid:
            assert finding["verdict"] == "ok", finding
        else:
            assert finding["verdict"] == "failed" and "Programs need" in finding["text"], finding
