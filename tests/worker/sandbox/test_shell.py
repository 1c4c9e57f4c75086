"""A command behaves as it would under `bash -c`."""

import subprocess

from tests.harness.waiting import wait_until

SCRIPTS = [
    "exit 3",
    "exit 137",
    "kill -9 $$",
    "sh -c 'kill -SEGV $$'",
    "true && sh -c 'kill -9 $$'",
    "echo one\nif",
    "echo one\n\nno-such-program\necho $LINENO",
    "set -x; echo 'a b' $(echo c); set +x",
    "cat <<EOF\n$((1 + 1)) 'x' \\\nEOF\nEOF",
    "cat <<'EOF'\nunfinished",
    "wc -c; read line; echo $?",
    'echo "$_" "$0" $# "$-" "$SHLVL" "${BASH_SOURCE[*]}" "${FUNCNAME[*]}" "${BASH_ENV-unset}"',
    "printf %s \"$BASH_EXECUTION_STRING\" # 'quoted' é \\",
    "return 4; echo $?",
    "trap 'echo bye $?' EXIT; set -eu; echo $missing; echo unreached",
    "shopt -s extglob\necho +(x)",
    "yes | head -1; echo ${PIPESTATUS[@]}; trap -p",
    "ls /proc/self/fd; echo out >/dev/stdout; echo err >/dev/stderr",
    "declare -p OLDPWD; pwd; echo $PWD",
    "tr '\\0' ' ' </proc/$$/cmdline | cut -c-12; true",
    *("echo $LINENO; sh -c 'kill $$' #".ljust(size, "x") for size in (4094, 4095, 4096, 32768)),
]


def test_results_equal_those_of_bash_c(own_machine, mode):
    worker = own_machine.start_worker(sandbox=mode)
    (own_machine.root / "it's here").mkdir()
    for cwd in "", "it's here":
        for script in SCRIPTS:
            reference = subprocess.run(
                ["env", "--default-signal", "bash", "-c", script],
                cwd=own_machine.root / cwd,
                env=own_machine.environment | {"LANG": "C.UTF-8"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            actual = worker.run(script, cwd=cwd)
            expected = (reference.returncode, reference.stdout, reference.stderr)
            assert (actual.status, actual.stdout, actual.stderr) == expected, script[:80]


def test_the_waiting_shell_runs_the_command_without_a_second_exec(machine):
    # Only a shell that was started in advance has BASH_ENV in its initial environment.
    assert machine.start_worker().get_output("grep -zc ^BASH_ENV= /proc/$$/environ; true") == "1\n"


def test_the_owners_bash_env_is_honoured(own_machine):
    (own_machine.root / "start").write_text("greeting=hello")
    worker = own_machine.start_worker(env=[f"BASH_ENV={own_machine.root}/start"])
    assert worker.get_output("echo $greeting") == "hello\n"


def test_a_variable_reaches_its_own_command_exactly_and_no_other(own_machine, mode):
    worker = own_machine.start_worker(sandbox=mode)
    value = "it's $(a) `b` \\ \n é" * 500
    assert worker.get_output("printenv ONCE", variables={"ONCE": value}) == value + "\n"
    assert worker.get_output("echo ${ONCE-unset}") == "unset\n"


def test_missing_cwd_runs_nothing(own_machine, mode):
    result = own_machine.start_worker(sandbox=mode).run("echo ran", cwd="gone")
    assert result.status != 0 and result.stdout == "" and "gone" in result.stderr


def test_no_program_waits_for_interactive_input(own_machine, mode):
    own_machine.create_repository()
    own_machine.run_script("git config core.pager 'sleep 600'; git config core.editor 'sleep 600'")
    worker = own_machine.start_worker(sandbox=mode)
    assert "first" in worker.get_output("git --paginate log")
    assert "empty commit message" in worker.run("git commit --allow-empty").stderr
    assert (
        worker.filter_successful(
            "test -t 0", ": </dev/tty", "echo url=https://a | git credential fill"
        )
        == []
    )


def test_files_get_the_owners_umask(machine):
    assert machine.start_worker().get_output("touch new; stat -c %a new") == "640\n"


def test_background_processes_end_with_the_shell(machine, mode):
    worker = machine.start_worker(sandbox=mode)
    hold_lock = "setsid flock lock sh -c 'touch held; exec sleep 300' &"
    result = worker.run(hold_lock + "until [ -e held ]; do sleep 0.01; done; echo started")
    assert (result.stdout, result.ended_background) == ("started\n", True)
    assert worker.filter_successful("flock -n lock true")
    assert not worker.run("sleep 0 & wait").ended_background


def test_terminate_and_kill_reach_the_whole_tree(own_machine, mode):
    worker, root = own_machine.start_worker(sandbox=mode), own_machine.root
    ignore_sigterm = "trap 'touch got_sigterm' TERM; touch ready; while :; do sleep 0.01; done"
    running = worker.start(f'trap : TERM; setsid sh -c "{ignore_sigterm}" & while :; do wait; done')
    wait_until((root / "ready").exists)
    worker.send_signal(running, "terminate")
    wait_until((root / "got_sigterm").exists)
    worker.send_signal(running, "kill")
    assert worker.wait_for_result(running).status == -9
    assert worker.get_output("echo next") == "next\n"
