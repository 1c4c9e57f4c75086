"""Creates a command's stdin: a pipe, or a terminal in the sandbox's own /dev/pts."""

import errno
import fcntl
import os
import signal
import termios
from contextlib import suppress

from . import linux
from .wire import ProcessSpec

MAX_TERMINALS = 256
"""Per sandbox. By default, the kernel has 3,072 for all sandboxes and containers together."""

_INPUT_PIPE_BYTES = 256 << 10
_IUTF8 = 0x4000  # on Linux and macOS; the `termios` module lacks it
_TERMINAL_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
)


def mount_terminal_directory() -> None:
    """Cover bubblewrap's /dev/pts, which has no limit, with one that has `MAX_TERMINALS`."""
    options = b"newinstance,ptmxmode=0666,mode=620,max=%d" % MAX_TERMINALS
    linux.mount("/dev/pts", linux.MS_NOSUID_NOEXEC, b"devpts", options)


def open_input(spec: ProcessSpec) -> tuple[int, int]:
    """Return the worker's descriptor and the command's."""
    if spec.terminal is None:
        reader, writer = os.pipe()
        with suppress(OSError):  # over the user's quota, or not Linux
            fcntl.fcntl(writer, linux.F_SETPIPE_SZ, _INPUT_PIPE_BYTES)
        return writer, reader
    try:
        controller, terminal = os.openpty()
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise OSError("every pseudo-terminal is in use") from None
        raise
    columns, rows = spec.terminal
    termios.tcsetwinsize(terminal, (rows, columns))
    attributes = termios.tcgetattr(terminal)
    attributes[0] |= _IUTF8  # Backspace then erases a whole character.
    termios.tcsetattr(terminal, termios.TCSANOW, attributes)
    return controller, terminal


def acquire_terminal() -> None:
    """Make stdin the controlling terminal. Runs in the child, after `setsid`."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for signal_number in _TERMINAL_SIGNALS:  # The worker may have been started with these ignored.
        signal.signal(signal_number, signal.SIG_DFL)
