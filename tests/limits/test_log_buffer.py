"""A log that nobody reads stops no daemon."""

import fcntl
import os
import pty
import re
import socket
import subprocess
import sys

import pytest

from tests.harness.waiting import WAIT_TIMEOUT, wait_until

LINE_COUNT = 50_000
WRITER_SCRIPT = f"""
import os, sys
from workbridge import logs
from workbridge.cli.daemon.process import configure_output
configure_output("info")
for index in range({LINE_COUNT // 2}):
    logs.write_lines([f"event=test index={{index}} " + "x" * 50])
    print("event=test on stdout")
os.close(int(sys.argv[1]))
sys.stdin.read()
"""


def open_socket_pair():
    return [end.detach() for end in socket.socketpair()]


def test_up_serves_and_stops_while_nobody_reads_its_output(harness):
    fifo = harness.directory / "fifo"
    os.mkfifo(fifo)
    with open(fifo, "r+b", buffering=0) as pipe:
        pipe.write(bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
        up = harness.start_up(prefix=("sh", "-c", f'exec "$@" >{fifo} 2>&1', "sh"), wait=False)
        wait_until((up.state / "url").exists)
        for _ in range(3):
            assert up.api.run_for_stdout("echo served") == "served\n"
        assert up.stop() == 0


@pytest.mark.parametrize("open_channel", [os.pipe, pty.openpty, open_socket_pair])
def test_every_line_is_written_or_counted(tmp_path, open_channel):
    reader, writer = open_channel()
    done_reader, done_writer = os.pipe()
    with (
        subprocess.Popen(
            [sys.executable, "-c", WRITER_SCRIPT, str(done_writer)],
            env=os.environ | {"WORKBRIDGE_STATE_DIR": str(tmp_path)},
            stdin=subprocess.PIPE,
            stdout=writer,
            stderr=writer,
            pass_fds=[done_writer],
        ) as process,
        open(reader) as output,
        open(done_reader) as done,
    ):
        os.close(writer)
        os.close(done_writer)
        done.read()
        assert "Nothing reads the output" in (tmp_path / "overloads" / "log").read_text()
        written_count = dropped_count = 0
        while written_count + dropped_count < LINE_COUNT:
            line = output.readline()
            assert line
            written_count += "event=test" in line
            if match := re.search(r"event=log_lines_dropped count=(\d+)", line):
                dropped_count += int(match[1])
        # One dropped line is the `limit_reached` event.
        assert written_count + dropped_count == LINE_COUNT + 1
        assert dropped_count > 0
        process.stdin.close()
        assert process.wait(WAIT_TIMEOUT) == 0
