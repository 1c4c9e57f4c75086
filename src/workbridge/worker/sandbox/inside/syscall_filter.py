"""A seccomp filter that denies the system calls through which a command could leave its sandbox.

The keyring holds the login session's credentials, `TIOCSTI` and `TIOCLINUX` insert input into a
terminal, and the other calls are frequent sources of kernel exploits. Denied calls fail with
ENOSYS, as on a kernel built without them, so programs use their fallbacks.
"""

import errno
import struct

type _Abis = dict[int, tuple[tuple[int, ...], tuple[int, ...]]]

# The order of the numbers below: add_key, request_key, keyctl, perf_event_open, bpf, userfaultfd.
# Each value also has the numbers of `ioctl`. Keys are the kernel's AUDIT_ARCH_* constants.
_X86_ABIS: _Abis = {
    0xC000_003E: ((248, 249, 250, 298, 321, 323), (16, 514)),  # x86-64, and x32
    0x4000_0003: ((286, 287, 288, 336, 357, 374), (54,)),  # i386
}
_ARM_ABIS: _Abis = {
    0xC000_00B7: ((217, 218, 219, 241, 280, 282), (29,)),  # arm64
    0x4000_0028: ((309, 310, 311, 364, 386, 388), (54,)),  # 32-bit Arm
}
_ABIS_BY_MACHINE = {
    "x86_64": _X86_ABIS,
    "i686": _X86_ABIS,
    "aarch64": _ARM_ABIS,
    "armv7l": _ARM_ABIS,
    "armv8l": _ARM_ABIS,
}
_IO_URING_NUMBERS = (425, 426, 427)  # the same in every ABI
_DENIED_IOCTLS = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
_X32_BIT = 0x4000_0000

# Offsets in `struct seccomp_data`. The kernel ignores the upper half of an ioctl's request.
_NUMBER_OFFSET, _ABI_OFFSET, _IOCTL_REQUEST_OFFSET = 0, 4, 24
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF_0000, 0x0005_0000, 0x8000_0000

type _Instruction = tuple[int, int, int, int]
"""The opcode, the instructions to skip if a comparison is true and if false, and the operand."""


def build_filter(machine: str) -> bytes | None:
    """Return the BPF program for `machine`, as `uname -m` names it, or None if it is unknown."""
    if machine not in _ABIS_BY_MACHINE:
        return None
    program: list[_Instruction] = [(_LOAD, 0, 0, _ABI_OFFSET)]
    for abi, (denied_numbers, ioctl_numbers) in _ABIS_BY_MACHINE[machine].items():
        block: list[_Instruction] = [(_LOAD, 0, 0, _NUMBER_OFFSET), (_AND, 0, 0, _X32_BIT - 1)]
        for number in *denied_numbers, *_IO_URING_NUMBERS:
            block += _build_branch(number, [(_RETURN, 0, 0, _ERRNO | errno.ENOSYS)])
        for number in ioctl_numbers:
            block += _build_branch(number, _build_ioctl_block())
        program += _build_branch(abi, [*block, (_RETURN, 0, 0, _ALLOW)])
    program.append((_RETURN, 0, 0, _KILL_PROCESS))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _build_branch(value: int, block: list[_Instruction]) -> list[_Instruction]:
    """Return instructions that run `block`, which must return, if the accumulator is `value`."""
    return [(_JUMP_IF_EQUAL, 0, len(block), value), *block]


def _build_ioctl_block() -> list[_Instruction]:
    block: list[_Instruction] = [(_LOAD, 0, 0, _IOCTL_REQUEST_OFFSET)]
    for request in _DENIED_IOCTLS:
        block += _build_branch(request, [(_RETURN, 0, 0, _ERRNO | errno.EPERM)])
    return [*block, (_RETURN, 0, 0, _ALLOW)]
