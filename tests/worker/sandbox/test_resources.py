"""Shared memory counts toward the memory limit, and commands yield the CPU."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest

from tests.harness.waiting import wait_until
from workbridge.worker.sandbox.inside.command_input import MAX_TERMINALS

# Each script allocates 96 MiB at most, and never has more than 8 MiB of it mapped.
PRELUDE = """
import ctypes, os, time
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
def fill_segment():
    address = libc.shmat(libc.shmget(0, 8 << 20, 0o600), None, 0)
    ctypes.memset(address, 1, 8 << 20)
    libc.shmdt(ctypes.c_void_p(address))
def fill_file(descriptor):
    os.write(descriptor, b"x" * (8 << 20))
"""
LIST_SEGMENTS = "tail -n +2 /proc/sysvipc/shm"


def build_command(script):
    return f"python3 -c {shlex.quote(PRELUDE + script)}"


@pytest.mark.parametrize("statement", ["fill_segment()", "fill_file(os.memfd_create('a'))"])
def test_unmapped_shared_memory_is_limited_and_freed(machine, statement):
    worker = machine.start_worker(max_memory_mb=64)
    result = worker.run(build_command(f"for _ in range(12): {statement}\ntime.sleep(10)"))
    assert result.status == -9 and "--max-memory-mb" in result.notes[0]
    wait_until(lambda: worker.get_output(LIST_SEGMENTS) == "")


def test_temporary_files_on_a_tmpfs_are_limited_and_freed(own_machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        own_machine.state = Path(directory)
        worker = own_machine.start_worker(max_memory_mb=64)
        worker.get_output("echo kept > /tmp/older; sleep 0.02")  # more than one clock tick
        script = (
            "descriptors = [os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)\n"
            "    for name in ('/dev/shm/large', '/tmp/large', '/tmp/older')]\n"
            "for descriptor in descriptors[:2] * 6: fill_file(descriptor)\ntime.sleep(10)"
        )
        result = worker.run(build_command(script))
        assert result.status == -9 and "--max-memory-mb" in result.notes[0]
        assert worker.get_output("find /dev/shm /tmp -name large; cat /tmp/older") == "kept\n"
        worker.close()


def test_shared_memory_counts_once_and_only_for_its_creator(own_machine):
    worker = own_machine.start_worker(max_memory_mb=64)
    script = (
        "for _ in range(5): fill_segment()\nopen('ready', 'w')\n"
        "while not os.path.exists('go'): time.sleep(0.01)"
    )
    running = worker.start(build_command(script))
    wait_until((own_machine.root / "ready").exists)
    script = (
        "import mmap\ndescriptor = os.memfd_create('a')\nfor _ in range(5): fill_file(descriptor)\n"
        "mapping = mmap.mmap(descriptor, 0); mapping.find(b'y'); os.fork(); time.sleep(0.4)"
    )
    worker.get_output(build_command(script))
    assert len(worker.get_output(f"{LIST_SEGMENTS}; touch go").splitlines()) == 5
    assert worker.wait_for_result(running).status == 0


def test_no_other_tmpfs_is_writable(machine):
    script = (
        "for path in $(findmnt -rn -t tmpfs -o TARGET); do\n"
        '  if [ "$(stat -fc %T $path)" = tmpfs -a -d $path -a -w $path ]; then echo $path; fi\n'
        "done 2>/dev/null"
    )
    writable_paths = machine.start_worker().get_output(script).split()
    # On some machines, the test's own directory is on a tmpfs.
    assert not writable_paths or machine.run_script("stat -fc %T .") == "tmpfs\n"


@pytest.mark.parametrize("prefix", ["", "setsid"])
def test_only_a_command_with_more_busy_processes_than_cpus_loses_priority(machine, prefix):
    worker = machine.start_worker()
    worker.wait_for_result(worker.send_request("discard"))
    # With one CPU, three busy processes suffice, and the rest of the machine is left alone.
    worker.process.cpu_affinity(worker.process.cpu_affinity()[:1])
    base_nice = os.nice(0)
    script = (
        f"for _ in 1 2 3; do {prefix} bash -c 'while ((SECONDS < 20)); do :; done' & done\n"
        f"until (($(nice) > {base_nice} || SECONDS > 20)); do sleep 0.05; done\n"
        f"! renice --priority {base_nice} $$ &>/dev/null || exit 1; nice\n"
    )
    if prefix:  # A kernel without autogroups has no such file.
        script += "while grep -qs 'nice 0' /proc/$!/autogroup; do sleep 0.05; done; kill $!"
    assert int(worker.get_output(script)) > base_nice
    assert int(worker.get_output("sleep 0.25; nice")) == base_nice


def test_a_sandbox_has_a_limited_number_of_terminals(machine):
    script = (
        "count = 0\ntry:\n"
        f"    while count <= {MAX_TERMINALS}: os.close(os.openpty()[1]); count += 1\n"
        "except OSError: print(count)"
    )
    assert machine.start_worker().get_output(build_command(script)) == f"{MAX_TERMINALS}\n"
