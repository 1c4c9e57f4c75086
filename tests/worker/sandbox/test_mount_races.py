"""A command that is running while a sandbox starts cannot redirect that sandbox's mounts."""

import shutil

import pytest


def start_worker_with_hook(machine, script, **settings):
    """Start a worker whose `bwrap` first runs `script`, as a command could at that moment."""
    machine.run_script("mkdir ~/hook")
    wrapper = machine.home / "hook/bwrap"
    wrapper.write_text(
        f"#!/bin/bash -e\nif [[ $* == *--as-pid-1* ]]; then\n{script}\nfi\n"
        f'exec {shutil.which("bwrap")} "$@"\n'
    )
    wrapper.chmod(0o755)
    path = f"{wrapper.parent}:{machine.environment['PATH']}"
    return machine.start_worker({"PATH": path}, **settings)


@pytest.mark.parametrize("target", ["/oldroot{home}/victim", "/run/home"])
def test_a_symlink_in_tmp_does_not_redirect_a_mount_point(machine, target):
    machine.run_script("mkdir ~/victim")
    script = (
        f"cd {machine.state}/sandbox/keys/*/tmp; rm -rf {machine.directory.name}\n"
        f"ln -s {target.format(home=machine.home)} {machine.directory.name}"
    )
    result = start_worker_with_hook(machine, script).run("pwd -P; ls /run/home")
    assert machine.run_script("ls ~/victim") == ""
    assert not result.error, result
    assert result.stdout.split()[0] == str(machine.root) and "home" not in result.stdout.split()


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_symlink_in_a_writable_directory_does_not_redirect_a_source(machine, is_nested):
    machine.run_script("mkdir -p ~/private ~/other/data data; echo secret > ~/private/key")
    shown = machine.root / "data" if is_nested else machine.home / "other/data"
    script = f"[ -L {shown} ] || {{ rmdir {shown}; ln -s {machine.home}/private {shown}; }}"
    worker = start_worker_with_hook(machine, script, allow_read=[shown])
    # Another workspace's commands can write `other`.
    worker.workdir["hidden"] += [machine.home / "other"]
    for _ in range(2):
        result = worker.run(f"cat {shown}/key ~/private/key")
        assert "secret" not in getattr(result, "stdout", "")
    assert not result.error, result


def test_a_command_cannot_move_a_workspace_that_is_under_tmp(machine):
    assert machine.start_worker().filter_successful(f"mv {machine.directory} /tmp/moved") == []
