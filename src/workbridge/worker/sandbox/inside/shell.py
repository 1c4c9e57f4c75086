"""The bash process that runs one command.

Starting bash takes longer than all the rest of a short call, so it is started in advance. Every way
of feeding a script to a running shell (`eval`, `source`, a script on a pipe) differs from `bash -c`
in something that agents see: messages, `set -x`, or a crash reported as exit 139. So the waiting
shell is a real `bash -c` that is blocked reading its startup file, `$BASH_ENV`, from a pipe. Its
argument is a placeholder, which the supervisor overwrites with the command before it unblocks bash.

Only speed depends on that write. The placeholder is itself a script that runs the command in a new
`bash -c`, which is what happens if the command is too long or the write is forbidden.
"""

import errno
import fcntl
import os
import select
import signal
import subprocess

from . import linux
from .command_input import acquire_terminal
from .wire import ProcessSpec, SandboxSetup

_PLACEHOLDER = b'exec -a bash %b -c "$BASH_EXECUTION_STRING"'
_PLACEHOLDER_SIZE = 4095
# With any of these, bash reads another startup file or none, or traces the prelude.
_STARTUP_VARIABLES = {"BASH_ENV", "POSIXLY_CORRECT", "POSIX_PEDANTIC", "SHELLOPTS"}
# Linux limits one argument to 128 KiB, and a character has up to 4 bytes.
_MAX_ARGUMENT_CHARACTERS = 32_000
_MAX_ARGUMENT_BYTES = 4 * _MAX_ARGUMENT_CHARACTERS
_STAT_ARG_END_INDEX = 46  # in /proc/PID/stat, counted from the field after the name


def check_shell(setup: SandboxSetup) -> None:
    """Raise an exception if bash cannot run here, before any command depends on it."""
    process = subprocess.run(
        ["bash", "--version"],
        executable=setup["shell"],
        env=setup["environment"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        close_fds=False,
        start_new_session=True,
    )
    if process.returncode == -signal.SIGKILL:
        raise OSError(errno.EAGAIN, "bash was killed as it started")
    if process.returncode:
        stderr_text = process.stderr.decode(errors="replace")
        raise OSError(f"{setup['shell']} exited with status {process.returncode}: {stderr_text}")


class Shell:
    """A bash that starts when its command is known."""

    pid = 0

    def __init__(self, setup: SandboxSetup, output_pipes: list[int]) -> None:
        """`output_pipes` are the write ends for stdout and stderr."""
        self._setup = setup
        self._output_pipes = output_pipes

    def prepare(self) -> None:
        """Do the work that does not depend on the command. Call it once, before `run`."""

    def run(self, spec: ProcessSpec, stdin: int | None = None) -> None:
        """Start the command and return. The caller reaps `pid`."""
        root = self._setup["root"]
        directory = os.path.join(root, spec.cwd) if spec.cwd else root
        os.chdir(directory)
        environment = {
            name: value
            for name, value in self._setup["environment"].items()
            if spec.omitted_env.get(name) != value
        }
        environment |= {**spec.caller_env, "PWD": directory, **spec.env}
        if not spec.inherits_env:
            environment = {**spec.caller_env, **spec.env}
        arguments = _build_script_arguments(spec.command)
        self._spawn(arguments, environment, stdin, is_terminal=spec.terminal is not None)

    def _spawn(
        self,
        arguments: list[bytes],
        environment: dict[str, str] | None,
        stdin: int | None = None,
        is_terminal: bool = False,
    ) -> None:
        # `os.posix_spawn(setsid=True)` is unavailable in builds for an old glibc, such as conda's.
        self._process = subprocess.Popen(
            [b"bash", b"-c", *arguments],
            executable=self._setup["shell"],
            env=environment,
            stdin=stdin,
            stdout=stdin if is_terminal else self._output_pipes[0],
            stderr=stdin if is_terminal else self._output_pipes[1],
            preexec_fn=acquire_terminal if is_terminal else None,  # noqa: PLW1509 (no threads)
            close_fds=False,  # every other descriptor of this process is close-on-exec
            start_new_session=True,
        )
        self.pid = self._process.pid


class WaitingShell(Shell):
    """A bash that starts before its command is known. It needs Linux and a private /proc.

    It inherits the supervisor's environment, which must be `setup["environment"]`.
    """

    @staticmethod
    def is_supported(setup: SandboxSetup) -> bool:
        return setup["confined"] and _STARTUP_VARIABLES.isdisjoint(setup["environment"])

    def __init__(self, setup: SandboxSetup, output_pipes: list[int]) -> None:
        super().__init__(setup, output_pipes)
        self._prelude_reader, self._prelude_writer = os.pipe()
        # One byte fills a pipe of one buffer, so it becomes writable once bash is reading it.
        fcntl.fcntl(self._prelude_writer, linux.F_SETPIPE_SZ, 1)
        os.write(self._prelude_writer, b"\n")
        os.chdir(setup["root"])
        script = (_PLACEHOLDER % _quote_word(os.fsencode(setup["shell"]))).ljust(_PLACEHOLDER_SIZE)
        os.set_inheritable(self._prelude_reader, True)
        os.putenv("BASH_ENV", f"/proc/self/fd/{self._prelude_reader}")
        self._spawn([script], None)
        os.close(self._prelude_reader)

    def prepare(self) -> None:
        """Wait until bash reads its startup file, and locate the placeholder in its memory."""
        select.select((), (self._prelude_writer,), ())
        stat_file = os.open(f"/proc/{self.pid}/stat", os.O_RDONLY)
        fields = os.read(stat_file, 4096).rpartition(b")")[2].split()
        os.close(stat_file)
        address = int(fields[_STAT_ARG_END_INDEX]) - _PLACEHOLDER_SIZE - 1
        self._placeholder = linux.RemoteMemory(self.pid, address, _PLACEHOLDER_SIZE)

    def run(self, spec: ProcessSpec, stdin: int | None = None) -> None:
        command = os.fsencode(spec.command)
        has_own_env = spec.caller_env or not spec.inherits_env
        if stdin is not None or has_own_env or len(command) > _MAX_ARGUMENT_BYTES:
            # A running bash can take none of these.
            self._process.kill()
            self._process.wait()
            os.close(self._prelude_writer)
            self.pid = 0
            super().run(spec, stdin)
            return
        if len(command) <= _PLACEHOLDER_SIZE:
            self._placeholder.try_write(command)
        lines = [b"exec %d<&-; unset BASH_ENV" % self._prelude_reader]
        if spec.cwd:
            directory = os.fsencode(os.path.join(self._setup["root"], spec.cwd))
            lines.append(b"cd -P %b || exit; unset OLDPWD; export OLDPWD" % _quote_word(directory))
        for name, value in spec.env.items():
            lines.append(b"export " + _quote_word(os.fsencode(f"{name}={value}")))
        # The last argument of the last command becomes the initial value of `$_`.
        lines.append(b"SECONDS=0 BASH_EXECUTION_STRING=%b; : bash" % _quote_word(command))
        prelude = b"\n".join(lines)
        try:
            while prelude:
                prelude = prelude[os.write(self._prelude_writer, prelude) :]
        except BrokenPipeError:  # bash was killed while it waited
            self._process.wait()
            super().run(spec)
        finally:
            os.close(self._prelude_writer)


def _build_script_arguments(command: str) -> list[bytes]:
    """Return the arguments of `bash -c`. A long `command` is split, and joined again by `eval`."""
    if len(script := os.fsencode(command)) <= _MAX_ARGUMENT_BYTES:
        return [script]
    parts = [
        os.fsencode(command[start : start + _MAX_ARGUMENT_CHARACTERS])
        for start in range(0, len(command), _MAX_ARGUMENT_CHARACTERS)
    ]
    references = b"".join(b"${%d}" % number for number in range(1, len(parts) + 1))
    return [b'eval "set --; %b"' % references, b"bash", *parts]


def _quote_word(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", b"'\\''") + b"'"
