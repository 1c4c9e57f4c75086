"""The seccomp filter denies its calls in every ABI, and leaves debuggers working."""

import errno
import struct

import pytest

from workbridge.worker.sandbox.inside.syscall_filter import build_filter

ALLOW, KILL = 0x7FFF_0000, 0x8000_0000
ENOSYS, EPERM = 0x5_0000 | errno.ENOSYS, 0x5_0000 | errno.EPERM
TIOCSTI, TCGETS, X32 = 0x5412, 0x5401, 0x4000_0000

PROBE_SOURCE = r"""
#include <errno.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(void) {
    long numbers[] = {SYS_add_key, SYS_request_key, SYS_keyctl, SYS_bpf, SYS_perf_event_open,
                      SYS_userfaultfd, SYS_io_uring_setup};
    for (int index = 0; index < 7; index++)
        printf("%d ", syscall(numbers[index], 0, 0, 0, 0, 0) < 0 ? errno : 0);
    printf("%d\n", ioctl(-1, TIOCSTI, "x") < 0 ? errno : 0);
}
"""


def run_filter(machine_name, abi, number, request=0):
    """Interpret the BPF program, since a kernel runs only the ABIs of its own architecture."""
    data = struct.pack("IIQQQ", number, abi, 0, 0, request)
    program = list(struct.iter_unpack("HBBI", build_filter(machine_name)))
    index = accumulator = 0
    while True:
        opcode, skip_if_true, skip_if_false, operand = program[index]
        index += 1
        match opcode:
            case 0x20:
                (accumulator,) = struct.unpack_from("I", data, operand)
            case 0x54:
                accumulator &= operand
            case 0x15:
                index += skip_if_true if accumulator == operand else skip_if_false
            case 0x06:
                return operand


@pytest.mark.parametrize(
    ("machine_name", "abi", "keyctl", "ioctl", "ptrace"),
    [
        ("x86_64", 0xC000_003E, 250, 16, 101),
        ("x86_64", 0xC000_003E, X32 | 250, X32 | 514, X32 | 521),
        ("x86_64", 0x4000_0003, 288, 54, 26),
        ("aarch64", 0xC000_00B7, 219, 29, 117),
        ("aarch64", 0x4000_0028, 311, 54, 26),
    ],
)
def test_every_abi_is_filtered(machine_name, abi, keyctl, ioctl, ptrace):
    assert run_filter(machine_name, abi, keyctl) == run_filter(machine_name, abi, 425) == ENOSYS
    assert run_filter(machine_name, abi, ioctl, 1 << 32 | TIOCSTI) == EPERM
    assert run_filter(machine_name, abi, ioctl, TCGETS) == ALLOW
    assert run_filter(machine_name, abi, ptrace) == ALLOW
    assert run_filter(machine_name, abi + 1, ptrace) == KILL


def test_a_command_is_filtered_and_can_trace_its_children(own_machine):
    (own_machine.root / "probe.c").write_text(PROBE_SOURCE)
    worker = own_machine.start_worker()
    stdout = worker.get_output("cc probe.c -o probe; strace -o trace ./probe; cat /proc/keys")
    assert list(map(int, stdout.split())) == [errno.ENOSYS] * 7 + [errno.EPERM]
    assert "keyctl(" in (own_machine.root / "trace").read_text()
