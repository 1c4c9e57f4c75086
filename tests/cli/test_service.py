"""`workbridge service`. `systemd-analyze` parses the unit; a mock `systemctl` logs its calls."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def run_service(tmp_path):
    systemctl = tmp_path / "bin" / "systemctl"
    systemctl.parent.mkdir()
    systemctl.write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\ntest ! -e {tmp_path}/unavailable\n'
    )
    systemctl.chmod(0o755)
    working_directory = tmp_path / "50% of it"
    working_directory.mkdir()
    environment = {
        "PATH": f"{systemctl.parent}:{os.defpath}",
        "XDG_CONFIG_HOME": str(tmp_path),
        "XDG_RUNTIME_DIR": str(tmp_path),
        "WORKBRIDGE_STATE_DIR": str(tmp_path / "state"),
        "WORKBRIDGE_WORKER_ID": "laptop",
        "SOME_SECRET": "secret-value",
    }

    def run(*arguments):
        command = [sys.executable, "-m", "workbridge", "service", *arguments]
        return subprocess.run(
            command, env=environment, cwd=working_directory, capture_output=True, text=True
        )

    run.unit = tmp_path / "systemd/user/workbridge.service"
    run.environment = environment
    return run


def test_systemd_parses_the_exact_arguments_that_were_given(run_service, tmp_path):
    special_characters = 'A=it\'s "100%h" $HOME \\ ; é\nExecStop=/bin/false'
    assert run_service("install", "--env", special_characters, "--slots", "2").returncode == 0
    verify_command = ["systemd-analyze", "--user", "verify", "--man=no", run_service.unit]
    verification = subprocess.run(
        verify_command, env=run_service.environment, capture_output=True, text=True
    )
    assert verification.returncode == 0
    assert run_service.unit.name not in verification.stderr
    debug_environment = run_service.environment | {"SYSTEMD_LOG_LEVEL": "debug"}
    dump = subprocess.run(
        verify_command, env=debug_environment, capture_output=True, text=True
    ).stdout
    # The dump quotes every argument for a shell, with C escapes.
    quoted = '"A=it\'s \\"100%h\\" \\$HOME \\\\ ; é\\nExecStop=/bin/false"'
    assert f"-m workbridge run --env {quoted} --slots 2\n" in dump
    for line in f"WorkingDirectory: {tmp_path}/50% of it", "KillMode: mixed", "Delegate: yes":
        assert line in dump
    assert "WORKBRIDGE_WORKER_ID=laptop" in dump
    assert "secret-value" not in dump


def test_install_starts_the_unit_and_uninstall_stops_and_removes_it(run_service, tmp_path):
    assert run_service("install", "--default-workspace").returncode == 0
    assert run_service.unit.stat().st_mode & 0o777 == 0o600
    assert run_service("uninstall").returncode == 0
    assert not run_service.unit.exists()
    calls = (tmp_path / "calls").read_text().replace("--user ", "").splitlines()
    assert [call for call in calls if call != "daemon-reload"] == [
        f"{subcommand} workbridge.service" for subcommand in ("enable", "restart", "disable --now")
    ]


def test_nothing_is_installed_after_a_mistyped_flag_or_without_systemd(run_service, tmp_path):
    assert "--slotz" in run_service("install", "--slotz", "2").stderr
    (tmp_path / "unavailable").touch()
    assert "systemctl --user daemon-reload` failed" in run_service("install").stderr
    assert not run_service.unit.exists()


def test_a_unit_that_workbridge_did_not_write_is_not_modified(run_service):
    run_service.unit.parent.mkdir(parents=True)
    run_service.unit.write_text("[Service]\n")
    assert run_service("install").returncode == run_service("uninstall").returncode == 1
    assert run_service.unit.read_text() == "[Service]\n"
