"""The files, processes and sockets that a command can and cannot access."""

import os
import socket

from tests.harness.waiting import wait_until
from workbridge.worker.sandbox.file_view import find_host_secrets

WAIT_FOR_GO = "touch ready; until [ -e go ]; do sleep 0.01; done"


def test_secrets_outside_the_workspace_cannot_be_read(machine):
    machine.run_script("mkdir .ssh other; echo s | tee .ssh/key other/key state/key", machine.home)
    worker = machine.start_worker({"OWNERS_SECRET": "hunter2"})
    read_commands = [f"cat {machine.home}/{name}/key" for name in (".ssh", "other", "state")]
    assert worker.filter_successful(
        *read_commands, "cat /etc/shadow", "ls /root/.ssh", "cat /etc/hosts"
    ) == ["cat /etc/hosts"]
    assert "hunter2" not in worker.run("env; cat /proc/*/environ /proc/*/cmdline").stdout


def test_config_files_that_are_not_world_readable_are_secrets(tmp_path):
    for name, mode in ("public", 0o644), ("ssh/host_key", 0o600), ("private/key", 0o644):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).parent.chmod(0o700 if name == "private/key" else 0o755)
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    assert set(find_host_secrets([tmp_path])) == {tmp_path / "ssh/host_key", tmp_path / "private"}


def test_nothing_outside_the_workspace_is_writable(machine):
    worker = machine.start_worker()
    directories = ["/", "/etc", "/usr", "/dev", "/run/workbridge", "/run/zygote/inside"]
    assert worker.filter_successful(*(f"test -w {path}" for path in directories)) == []
    assert (
        worker.filter_successful("test -w /proc/sys/kernel/core_pattern", "chmod a+r /dev/null")
        == []
    )
    worker.run("echo x > ../escaped; echo x > inside")
    assert (machine.root / "inside").exists() and not (machine.home / "escaped").exists()


def test_a_command_has_no_capabilities_and_cannot_get_any(machine):
    machine.create_repository()
    worker = machine.start_worker()
    capability_sets = worker.get_output("awk '/^Cap/ {print $2}' /proc/self/status").split()
    assert len(capability_sets) == 5 and {int(mask, 16) for mask in capability_sets} == {0}
    assert "NoNewPrivs:\t1" in worker.get_output("cat /proc/self/status")
    forbidden = ["mount -o remount,bind,rw .git/config", "umount -l .git/hooks", "unshare -Ur true"]
    assert worker.filter_successful(*forbidden, "unshare -m true", "mount --version") == [
        "mount --version"
    ]


def test_a_command_cannot_see_or_signal_the_worker_its_supervisor_or_another_command(machine):
    worker = machine.start_worker()
    other = worker.start(f"{WAIT_FOR_GO}; echo survived", variables={"TOKEN": "hunter2"})
    wait_until((machine.root / "ready").exists)
    *visible_processes, shell_pid = worker.get_output("echo /proc/[0-9]* $$").split()
    assert visible_processes == ["/proc/1", f"/proc/{shell_pid}"]
    forbidden = ["cat /proc/1/environ", ": </proc/1/mem", "ls -L /proc/1/fd/3", "renice -n 5 1"]
    assert worker.filter_successful(f"kill -0 {worker.process.pid}", *forbidden) == []
    assert worker.get_output("for s in INT TERM STOP KILL; do kill -$s 1; done; echo on") == "on\n"
    worker.get_output("touch go")
    assert worker.wait_for_result(other).stdout == "survived\n"


def test_the_loopback_is_shared_by_one_key_and_by_nothing_else(machine):
    machine.run_script("mkdir other", machine.home)
    worker = machine.start_worker()
    with socket.create_server(("127.0.0.1", 0)) as host:
        connect = f": </dev/tcp/127.0.0.1/{host.getsockname()[1]}"
        assert worker.filter_successful(connect) == []
        listen = f"import socket, os; s = socket.create_server({host.getsockname()})"
        server = worker.start(f"python3 -c \"{listen}; os.system('{WAIT_FOR_GO}')\"")
        wait_until((machine.root / "ready").exists)
        assert worker.filter_successful(connect)
        assert worker.filter_successful(connect, root=machine.home / "other") == []
        worker.get_output("touch go")
        assert worker.wait_for_result(server).status == 0
        worker.close()
        assert machine.start_worker(network="host").filter_successful(connect)


def test_state_and_the_workers_code_stay_protected_inside_a_workspace(machine):
    machine.run_script(
        "mkdir -p a/state b/code; echo secret | tee a/state/key a/settings b/code/x.py"
    )
    worker = machine.start_worker()
    worker.workdir["hidden"] += [machine.root / "a/state", machine.root / "a/settings"]
    worker.workdir["read_only"] += [machine.root / "b/code"]
    forbidden = ["cat a/state/key", "cat a/settings", "touch a/state/x", "rm a/settings", "mv a c"]
    forbidden += ["echo >> b/code/x.py", "mv b c", "mv b/code b/old"]
    permitted = ["cat b/code/x.py", "touch a/new b/new"]
    assert worker.filter_successful(*forbidden, *permitted) == permitted
    machine.run_script("echo newer > a/draft; mv a/draft a/settings")
    wait_until(lambda: not worker.filter_successful("cat a/settings"))


def test_the_owner_can_allow_paths_and_variables(machine):
    machine.run_script("mkdir data out; echo facts > data/file; ln -s data link", machine.home)
    worker = machine.start_worker(
        {"PASSED": "on"}, allow_read=["~/link"], allow_write=["~/out"], env=["PASSED", "SET=a=b"]
    )
    script = "cat ../link/file; echo $PASSED $SET > ../out/file; test ! -w ../data/file"
    assert worker.get_output(script) == "facts\n"
    assert (machine.home / "out/file").read_text() == "on a=b\n"


def test_home_and_tmp_persist_on_disk_and_are_private(machine):
    machine.run_script("mkdir other", machine.home)
    worker = machine.start_worker()
    worker.get_output("echo 1 | tee ~/kept /tmp/kept /dev/shm/kept")
    read_commands = ["cat ~/kept", "cat /tmp/kept", "cat /dev/shm/kept"]
    assert worker.filter_successful(*read_commands) == read_commands
    assert worker.filter_successful(*read_commands, root=machine.home / "other") == []
    devices = worker.get_output("stat -c %d ~ /tmp /var/tmp /dev/shm").split()
    assert set(devices) == {str(machine.state.stat().st_dev)}
    worker.get_output("mkdir -p /tmp/a/b; chmod 0 /tmp/a/b /tmp/a")
    worker.wait_for_result(worker.send_request("discard"))
    assert worker.filter_successful(*read_commands) == ["cat ~/kept"]
    assert worker.filter_successful("test -e /tmp/a") == []


def test_root_replaced_by_a_symlink_is_never_mounted(own_machine):
    own_machine.run_script("mkdir private; rmdir project; ln -s private project", own_machine.home)
    assert "symlink" in own_machine.start_worker().run("touch ran").text
    assert os.listdir(own_machine.home / "private") == []


def test_a_symlink_left_in_tmp_does_not_redirect_the_next_sandboxs_mounts(own_machine):
    old_worker = own_machine.start_worker()
    old_worker.get_output("true")
    old_worker.close()
    (private_tmp,) = own_machine.state.glob("sandbox/keys/*/tmp")
    mount_point = own_machine.directory.relative_to("/tmp")
    own_machine.run_script(
        f"mkdir ~/target; rm -r {mount_point}; ln -s ~/target {mount_point}", private_tmp
    )
    assert own_machine.start_worker().get_output("pwd") == f"{own_machine.root}\n"
    assert os.listdir(own_machine.home / "target") == []


def test_extension_config_reaches_the_command(machine, mode):
    worker = machine.start_worker(sandbox=mode, env=["PATH=/usr/bin:/bin"])
    client_script = (
        "s = socket.socket(socket.AF_UNIX); s.connect(os.environ['HELLO_SOCKET']); print(s.recv(9))"
    )
    assert worker.get_output(f'python3 -c "import os, socket; {client_script}"') == "b'hello\\n'\n"
    script = """extension; git config --get-all 'url.a "b".insteadOf'"""
    assert worker.get_output(script) == "extension\none\ntwo\\\n"
    if mode == "bubblewrap":
        assert worker.get_output("cat </dev/tcp/127.0.0.1/80") == "hello\n"
