"""`exec` with input and variables, and `exec -t`, `shell` and `attach` on a real terminal."""

import pty
import random
import re
import signal
import subprocess
import termios
from contextlib import contextmanager

import pytest

from tests.client.support import Terminal
from tests.harness.waiting import WAIT_TIMEOUT
from workbridge.cli.workspace.terminal import EscapeFilter

DATA = random.Random(0).randbytes(5 << 20)


@contextmanager
def spawn_on_terminal(deployment, *arguments):
    """Yield the process, its screen and its keyboard. Asserts that the terminal is restored."""
    controller, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 100))
    attributes = termios.tcgetattr(device)
    with open(controller, "r+b", 0) as keyboard, open(device, "rb", 0):
        with deployment.spawn_cli(*arguments, stdin=device, stdout=device) as process:
            yield process, Terminal(keyboard), keyboard
        assert termios.tcgetattr(device) == attributes


def run_with_input(deployment, data, *arguments):
    with deployment.spawn_cli("exec", "-w", "api", *arguments, stdin=subprocess.PIPE) as process:
        stdout, stderr = process.communicate(data, WAIT_TIMEOUT)
    assert (process.returncode, stderr) == (0, b"")
    return stdout


@pytest.mark.parametrize("data", [b"x\n", DATA], ids=len)
def test_piped_input_reaches_the_command(deployment, data):
    assert run_with_input(deployment, data, "cat") == data


def test_input_is_left_unread_with_n_and_may_be_left_unread_by_the_command(deployment):
    assert run_with_input(deployment, b"x", "-n", "-e", "A=b=c", "cat; echo $A") == b"b=c\n"
    assert run_with_input(deployment, DATA * 2, "head -c 5") == DATA[:5]


def test_no_wait_sends_a_redirected_file(deployment, client, tmp_path):
    (tmp_path / "input").write_text("x\n")
    with (tmp_path / "input").open() as stdin:
        started = deployment.run_cli("exec", "-w", "api", "--no-wait", "cat", stdin=stdin)
    assert client.operation(started.stdout.decode().strip()).wait().stdout == "x\n"


def test_a_shell_has_job_control_and_outlives_its_connections(deployment):
    with spawn_on_terminal(deployment, "shell", "-w", "api") as (process, screen, keyboard):
        screen.read_until("\x1b[?2004h")  # The prompt turns bracketed paste on.
        keyboard.write(b"stty size; KEPT=4; sh -c 'echo run$0; exec sleep 60' ning\r")
        screen.read_until("24 100")
        screen.read_until("running")
        keyboard.write(b"\x1a")
        screen.read_until("Stopped")
        termios.tcsetwinsize(keyboard, (30, 90))
        process.send_signal(signal.SIGWINCH)
        keyboard.write(b"until stty size | grep '30 9'; do sleep 0.02; done\r")
        screen.read_until("30 90")
        keyboard.write(b"~.")
        operation_id = re.search(r"attach (op_\w+)", process.stderr.read().decode())[1]
    assert process.returncode == 0
    with spawn_on_terminal(deployment, "attach", operation_id) as (process, screen, _):
        screen.read_until("30 90")
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    with spawn_on_terminal(deployment, "attach", operation_id) as (process, screen, keyboard):
        screen.read_until("30 90")
        keyboard.write(b"disown -a; exit $KEPT\r")
    assert process.returncode == 4


def test_a_short_command_on_a_terminal_prints_its_output(deployment):
    completed = deployment.run_cli("exec", "-w", "api", "-t", "test -t 0 && echo yes; exit 3")
    assert (completed.stdout, completed.returncode) == (b"yes\r\n", 3)


@pytest.mark.parametrize(
    ("keys", "forwarded", "should_detach"),
    [
        (b"a~.", b"a~.", False),
        (b"\r~/x", b"\r~/x", False),
        (b"~~.", b"~.", False),
        (b"a\r~.b", b"a\r", True),
    ],
)
def test_only_a_tilde_and_a_period_at_the_start_of_a_line_detach(keys, forwarded, should_detach):
    escape_filter = EscapeFilter()
    assert (escape_filter.filter_keys(keys), escape_filter.should_detach) == (
        forwarded,
        should_detach,
    )
