"""Sandboxes start, stop and fail without leaking processes or descriptors."""

import os
import resource
import shutil
import signal
from contextlib import closing

import pytest

from tests.harness.waiting import is_alive, wait_until
from tests.worker.sandbox.machine import BROKEN, BUSY, IS_ROOT, Machine
from workbridge.worker.sandbox.cgroups import get_delegated_cgroup
from workbridge.worker.sandbox.settings import SandboxSettings

HOLD_LOCK = "setsid flock lock sh -c 'touch held; exec sleep 300' & wait"


def test_new_worker_waits_for_the_processes_of_a_killed_worker(machine, mode):
    old_worker = machine.start_worker(sandbox=mode)
    old_worker.start(HOLD_LOCK)
    wait_until((machine.root / "held").exists)
    new_worker = machine.start_worker(sandbox=mode)
    attempt = new_worker.start("flock -n lock echo free")
    old_worker.process.kill()
    assert new_worker.wait_for_result(attempt).stdout == "free\n"


def test_close_kills_every_process(own_machine, mode):
    worker = own_machine.start_worker(sandbox=mode)
    running = worker.start(HOLD_LOCK)
    wait_until((own_machine.root / "held").exists)
    processes = worker.process.children(recursive=True)
    worker.wait_for_result(worker.send_request("close"))
    assert [process for process in processes if process.is_running()] == []
    assert worker.wait_for_result(running).status == -9


def test_idle_sandbox_stops_only_when_no_command_is_running(own_machine):
    own_machine.run_script("mkdir ../other")
    worker = own_machine.start_worker(idle_timeout=0.05)
    running = worker.start("touch ready; until [ -e go ]; do sleep 0.01; done; echo finished")
    wait_until((own_machine.root / "ready").exists)
    worker.get_output("true", root=own_machine.home / "other")
    wait_until(lambda: len(worker.process.children()) == 1)
    own_machine.run_script("touch go")
    assert worker.wait_for_result(running).stdout == "finished\n"
    wait_until(lambda: not worker.process.children())
    assert worker.get_output("echo again") == "again\n"


def test_newly_hidden_path_takes_effect_after_running_commands_finish(own_machine):
    worker = own_machine.start_worker()
    running = worker.start("touch ready; until [ -e go ]; do sleep 0.01; done; echo finished")
    wait_until((own_machine.root / "ready").exists)
    worker.workdir["hidden"] += [own_machine.root / "ready"]
    worker.get_output("touch go")
    assert worker.wait_for_result(running).stdout == "finished\n"
    assert worker.filter_successful("cat ready") == []


def test_commands_see_a_recreated_workspace_directory(own_machine, mode):
    worker = own_machine.start_worker(sandbox=mode)
    worker.get_output("touch old")
    own_machine.run_script("rm -r project; mkdir project; touch project/new", own_machine.home)
    assert worker.get_output("ls") == "new\n"


@pytest.mark.parametrize("depth", range(5), ids=["bwrap", "outer", "zygote", "supervisor", "bash"])
def test_a_sandbox_recovers_when_any_of_its_idle_processes_is_killed(own_machine, depth):
    worker = own_machine.start_worker()
    worker.get_output("true")
    wait_until(lambda: len(worker.process.children(recursive=True)) == 5)
    target = worker.process.children(recursive=True)[depth]
    target.kill()
    wait_until(lambda: not is_alive(target))

    def has_run():
        """A command that starts while the sandbox is still terminating is killed with it."""
        result = worker.run("echo ran")
        if result.error != BUSY and result.status != -signal.SIGKILL:
            assert (result.status, result.stdout) == (0, "ran\n")
            return True
        return False

    wait_until(has_run)
    assert worker.get_output("echo again") == "again\n"


def test_missing_or_broken_bubblewrap_reports_the_fix_and_recovers(own_machine):
    bin_directory = own_machine.home / "bin"
    bin_directory.mkdir()
    worker = own_machine.start_worker({"PATH": str(bin_directory)})
    missing = worker.wait_for_result(worker.send_request("probe"))
    assert missing.error == BROKEN and "install bubblewrap" in missing.text
    apparmor_profile = f"{bin_directory}/bwrap flags=(unconfined)"
    for stderr_text, fix in {
        "loopback: Failed RTM_NEWADDR: Operation not permitted": apparmor_profile,
        "setting up uid map: Permission denied": "apparmor_parser -r",
        "Creating new namespace failed: No space left on device": "user.max_user_namespaces",
    }.items():
        own_machine.run_script(
            f"printf '#!/bin/sh\\necho bwrap: {stderr_text} >&2' > bwrap", bin_directory
        )
        (bin_directory / "bwrap").chmod(0o755)
        broken = worker.run("touch ran")
        assert broken.error == BROKEN and stderr_text in broken.text and fix in broken.text
    assert not (own_machine.root / "ran").exists()
    (bin_directory / "bwrap").unlink()
    (bin_directory / "bwrap").symlink_to(shutil.which("bwrap"))
    assert worker.run("echo repaired").stdout == "repaired\n"


def test_descriptor_exhaustion_is_transient_and_leaks_nothing(own_machine, mode):
    own_machine.create_repository()
    worker = own_machine.start_worker(sandbox=mode)
    worker.wait_for_result(worker.send_request("probe"))
    process = worker.process
    idle_descriptor_count, (_, hard) = process.num_fds(), process.rlimit(resource.RLIMIT_NOFILE)
    # The limit also caps the descriptors that all of this user's processes have in transit, so
    # while other tests run, every low limit may be too low.
    for extra_descriptors in (*range(20), hard - idle_descriptor_count):
        process.rlimit(resource.RLIMIT_NOFILE, (idle_descriptor_count + extra_descriptors, hard))
        result = worker.run("echo >> runs")
        if not result.error:
            break
        assert result.error == BUSY, result
        process.rlimit(resource.RLIMIT_NOFILE, (hard, hard))
        worker.wait_for_result(worker.send_request("discard"))
        assert (process.num_fds(), process.children()) == (idle_descriptor_count, [])
    assert extra_descriptors > 0 and (own_machine.root / "runs").read_text() == "\n"


def test_process_exhaustion_is_transient_and_leaks_nothing(mode):
    with closing(Machine("ordinary" if IS_ROOT else "self")) as machine:
        worker = machine.start_worker(sandbox=mode)
        worker.wait_for_result(worker.send_request("probe"))
        process = worker.process
        idle_descriptor_count, original_limit = (
            process.num_fds(),
            resource.getrlimit(resource.RLIMIT_NPROC),
        )
        machine.run_script(f"prlimit --pid {process.pid} --nproc=1:")
        assert worker.run("echo >> runs").error == BUSY
        assert (process.num_fds(), process.children()) == (idle_descriptor_count, [])
        machine.run_script(f"prlimit --pid {process.pid} --nproc={original_limit[0]}:")
        assert worker.get_output("echo >> runs; wc -l < runs") == "1\n"


def test_exceeding_a_limit_kills_only_that_command(machine, mode):
    worker = machine.start_worker(sandbox=mode, max_memory_mb=64, max_processes=30)
    other_command = worker.start("until [ -e go ]; do sleep 0.01; done; echo fine")
    allocator = "python3 -c 'import time; data = b\"x\" * (40 << 20); time.sleep(300)'"
    for script, flag in {
        f"{allocator} & {allocator}; wait": "--max-memory-mb",
        "for n in {1..40}; do sleep 300 & done; wait": "--max-processes",
    }.items():
        result = worker.run(script)
        assert result.status == -9 and flag in result.notes[0]
    worker.get_output("touch go")
    assert worker.wait_for_result(other_command).stdout == "fine\n"


def test_kernel_limits_forks_between_supervisor_checks(machine):
    # Suspension simulates a supervisor that gets no CPU time. The loop stops at 200 forks.
    worker = machine.start_worker(max_processes=10)
    fork_script = """python3 -c 'import os, time
open("ready", "w").close()
while not os.path.exists("go"): time.sleep(0.01)
try:
    for fork_count in range(200): os.fork() or (time.sleep(300), os._exit(0))
finally:
    open("draft", "w").write(str(fork_count)); os.rename("draft", "fork_count"); time.sleep(300)'"""
    running = worker.start(fork_script)
    wait_until((machine.root / "ready").exists)
    supervisor = worker.process.children(recursive=True)[3]
    supervisor.suspend()
    machine.run_script("touch go")
    wait_until((machine.root / "fork_count").exists)
    supervisor.resume()
    assert "--max-processes" in worker.wait_for_result(running).notes[0]
    # RLIMIT_NPROC does not apply to root, who needs a cgroup.
    is_limited = machine.owner or os.geteuid() != 0 or get_delegated_cgroup()
    assert (int((machine.root / "fork_count").read_text()) < 100) == bool(is_limited)


def test_memory_limit_counts_shared_pages_once_and_ignores_reserved_pages(own_machine):
    script = "data = b'x' * (40 << 20); m = mmap.mmap(-1, 1 << 30); os.fork(); time.sleep(0.4)"
    worker = own_machine.start_worker(max_memory_mb=64)
    assert worker.get_output(f'python3 -c "import mmap, os, time; {script}"; echo fine') == "fine\n"


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"allow_read": ("/no/such/directory",)}, "--allow-read"),
        ({"allow_write": ("",)}, "--allow-write"),
        ({"allow_read": ("/",)}, "--allow-read"),
        ({"env": ("A B=c",)}, "--env"),
        ({"max_memory_mb": -1}, "--max-memory-mb"),
        ({"max_processes": 0}, "--max-processes"),
    ],
)
def test_invalid_setting_names_its_flag(settings, flag):
    with pytest.raises(ValueError, match=flag):
        SandboxSettings(**settings)


def test_the_supervisor_pid_is_valid_outside_the_sandbox(machine, mode):
    worker = machine.start_worker(sandbox=mode)
    worker.run("true")
    running = worker.start(">started; sleep 300; exit")
    wait_until((machine.root / "started").exists)

    def find_sleep_process():
        children = worker.process.children(recursive=True)
        return next((child for child in children if is_alive(child) and child.name() == "sleep"), 0)

    expected_pid = wait_until(find_sleep_process).parent().ppid()
    worker.send_signal(running, "kill")
    assert worker.wait_for_result(running).supervisor_pid == expected_pid
