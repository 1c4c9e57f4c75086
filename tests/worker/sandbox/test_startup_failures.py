"""A permanent failure reports its cause. Only resource exhaustion and SIGKILL are retried."""

import json
import shlex
import shutil

import pytest

from tests.worker.sandbox.machine import BROKEN, BUSY


def start_worker_with_bwrap(machine, script):
    """Start a worker whose `bwrap` is the bash `script`."""
    program = machine.home / "bin/bwrap"
    program.parent.mkdir()
    program.write_text(f"#!/bin/bash\n{script}\n")
    program.chmod(0o755)
    return machine.start_worker({"PATH": f"{program.parent}:{machine.environment['PATH']}"})


def start_worker_with_patched_zygote(machine, statement):
    """Start a worker whose zygote first executes `statement`, as a defective Python build would."""
    prelude = shlex.quote(f"import ctypes, os, select, subprocess\n{statement}\nimport sys;")
    script = f'prelude={prelude}; exec {shutil.which("bwrap")} "${{@/#import sys;/"$prelude"}}"'
    return start_worker_with_bwrap(machine, script)


def replace_function(name, body):
    return f"def replacement(*args, **kwargs): {body}\n{name} = replacement"


def create_corrupt_library(directory):
    """Return an `--env` entry with which bash cannot load, if it may read `directory`."""
    directory.mkdir()
    (directory / "libc.so.6").write_text("corrupt")
    return f"LD_LIBRARY_PATH={directory}"


PERMANENT_FAULTS = {
    "NotImplementedError: no setsid": replace_function(
        "subprocess.Popen", "raise NotImplementedError('no setsid')"
    ),
    "Segmentation fault": replace_function("subprocess.Popen", "ctypes.string_at(0)"),
    "must be callable": "ctypes.CDLL.process_vm_writev = None",
    "has no attribute 'set_inheritable'": "del os.set_inheritable",
    "has no attribute 'select'": "del select.select",
    "No module named 'absent'": "import absent",
}


@pytest.mark.parametrize("cause", PERMANENT_FAULTS)
def test_defective_python_is_a_permanent_error_with_its_cause(own_machine, cause):
    worker = start_worker_with_patched_zygote(own_machine, PERMANENT_FAULTS[cause])
    for result in worker.wait_for_result(worker.send_request("probe")), worker.run("touch ran"):
        assert result.error == BROKEN and cause in result.text, result
    assert not (own_machine.root / "ran").exists()


@pytest.mark.parametrize("exception", ["MemoryError", "BlockingIOError(11, 'fork')"])
def test_resource_exhaustion_in_a_supervisor_is_transient(own_machine, exception):
    statement = replace_function("subprocess.Popen", f"raise {exception}")
    assert start_worker_with_patched_zygote(own_machine, statement).run("true").error == BUSY


def test_sigkill_during_startup_is_transient(own_machine):
    assert start_worker_with_bwrap(own_machine, "kill -9 $$").run("true").error == BUSY


def test_exception_while_spawning_the_shell_reaches_stderr(own_machine):
    worker = own_machine.start_worker(sandbox="none")
    result = worker.run("true", variables={"NAME": "\0"})
    assert result.status == 126 and "cannot start bash: embedded null" in result.stderr
    assert worker.get_output("echo next") == "next\n"


def test_probe_reports_a_shell_that_fails_silently(own_machine, mode):
    startup_file = own_machine.home / "startup"
    startup_file.write_text("exit 3")
    worker = own_machine.start_worker(
        sandbox=mode, env=[f"BASH_ENV={startup_file}"], allow_read=[startup_file]
    )
    result = worker.wait_for_result(worker.send_request("probe"))
    assert result.error == BROKEN and "status 3" in result.text


def test_up_doctor_and_calls_report_a_shell_that_cannot_load(harness, mode):
    directory = harness.directory / "lib"
    variable = create_corrupt_library(directory)
    flags = [f"--sandbox={mode}", f"--env={variable}", f"--allow-read={directory}"]
    cause = f"{directory}/libc.so.6"

    up = harness.start_up(*flags)
    assert cause in up.log
    error = up.api.call_command("touch ran").expect_json(503)
    assert (error["code"], error["outcome"]) == ("COMMAND_UNAVAILABLE", "not_started")
    assert error["retryable"] is False and cause in error["error"]

    doctor = harness.run_cli("doctor", "--json", *flags, cwd=up.root)
    findings = {finding["topic"]: finding for finding in json.loads(doctor.stdout)["findings"]}
    assert findings["command"]["verdict"] == "failed" and cause in findings["command"]["text"]
