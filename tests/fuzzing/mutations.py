"""Random changes to valid inputs: to their bytes, or to the values that they encode."""

import msgspec

# Enough levels of nesting to overflow the C stack, and little enough for a socket's buffer.
MAX_INPUT_BYTES = 192 * 1024
_TOKENS = (
    *(bytes([byte]) for byte in b"\0\n\r\t \"'\\/*?.,:;=@%#!$-_[]{}()<>\x1b\x7f\x80\xc1\xff"),
    *(b"\xff" * 4, b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0" * 4, b"0000", b"0001", b"ffff"),
    *(b"-1", b"9" * 20, b"1e999", b"nan", b"null", b"\r\n", b"../", b"**/", b"%00", b"\\ud800"),
    *(b"\xed\xa0\x80", b"\xef\xbb\xbf", "é".encode(), "٣".encode(), "\u2028".encode()),
    # MessagePack: one level of nesting, and an array, a map and bytes that claim 4 GiB.
    *(b"\x91", b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"),
)
_VALUES = (
    *(None, True, False, 0, -1, 1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e308, float("nan")),
    *("", "\0", "é", "../..", "x" * 5000, b"", b"\xff", [], {}, [[]], [None], {"": {}}),
)


def mutate_bytes(data, samples, rng):
    """Return `data` with one change, which may copy a part of one of `samples`."""
    start = rng.randint(0, len(data))
    end = start + rng.choice((1, 1, 2, 4, 8, 32))
    match rng.randrange(17):
        case 0 | 1 | 2:
            end, replacement = start + 1, rng.randbytes(1)
        case 3 | 4:
            replacement = rng.choice(_TOKENS)
            end = start + len(replacement)
        case 5 | 6 | 7:
            end, replacement = start, rng.choice(_TOKENS)
        case 8 | 9:
            replacement = b""
        case 10:
            end, replacement = len(data), b""
        case 11 | 12 | 13:
            sample = rng.choice(samples)
            offset = rng.randint(0, len(sample))
            replacement = sample[offset : offset + rng.choice((4, 16, 64, len(sample)))]
        case 14:  # A decoder that ignores an unknown key must still skip its value.
            start = end = data.find(b"{", start) + 1
            depth = rng.choices((1, 2000, MAX_INPUT_BYTES), (4, 1, 2))[0] if start else 1
            replacement = b'"x":%b%b,' % (b"[" * depth, b"]" * depth)
        case _:  # Repetition causes deep nesting, and exposes superlinear time and memory.
            unit = rng.choice((data[start:end] or b"a", rng.choice(_TOKENS)))
            size = rng.choices((64, 4096, 60_000), (12, 3, 1))[0]
            end, replacement = start, unit * (size // len(unit))
    return (data[:start] + replacement + data[end:])[:MAX_INPUT_BYTES]


def mutate_encoded_value(data, codec, samples, rng):
    """Return `data` with one value changed, or unchanged if `codec` cannot decode it."""

    def mutate_value(value):
        if isinstance(value, dict | list) and value and rng.random() < 0.9:
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            if rng.random() < 0.1:
                del value[key]
            else:
                value[key] = mutate_value(value[key])
            return value
        if isinstance(value, bytes) and rng.random() < 0.7:
            return mutate_bytes(value, samples, rng)
        if isinstance(value, str) and rng.random() < 0.7:
            return mutate_bytes(value.encode(), samples, rng).decode(errors="replace")
        return rng.choice(_VALUES)

    try:
        return codec.encode(mutate_value(codec.decode(data)))[:MAX_INPUT_BYTES]
    except ValueError, RecursionError, msgspec.MsgspecError:
        return data


def generate_input(samples, codec, rng):
    """Return one of `samples` after a few changes. `codec` is their msgspec format, or None."""
    data = rng.choice(samples)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 6))):
        if codec and rng.random() < 0.5:
            data = mutate_encoded_value(data, codec, samples, rng)
        else:
            data = mutate_bytes(data, samples, rng)
    return data
