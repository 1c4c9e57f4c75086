"""Properties of output truncation and retention."""

import re

from hypothesis import given
from hypothesis import strategies as st

from workbridge.protocol.output import STDOUT, OutputChunk, OutputRetention
from workbridge.worker.execution.capture import StreamCapture, truncate_streams

chunk_lists = st.lists(
    st.one_of(st.binary(max_size=80), st.text(max_size=40).map(str.encode)), max_size=6
)


def create_capture(chunks, max_bytes):
    capture = StreamCapture(max_bytes)
    for part in chunks:
        capture.append(part)
    return capture


@given(chunk_lists, chunk_lists, st.integers(1, 400))
def test_streams_fit_the_limit_and_are_complete_unless_truncated(stdout, stderr, max_bytes):
    *texts, truncated = truncate_streams(
        create_capture(stdout, max_bytes), create_capture(stderr, max_bytes), max_bytes
    )
    full_texts = [b"".join(chunks).decode(errors="replace") for chunks in (stdout, stderr)]
    assert len("".join(texts).encode()) <= max_bytes
    assert truncated == (texts != full_texts)
    if len(full_texts[1].encode()) <= max_bytes // 2:
        assert texts[1] == full_texts[1]


@given(st.text("a€😀", min_size=200), st.integers(40, 150))
def test_truncated_stream_has_head_tail_and_omitted_byte_count(text, max_bytes):
    truncated_text, _, _ = truncate_streams(
        create_capture([text.encode()], max_bytes), StreamCapture(max_bytes), max_bytes
    )
    head, omitted, tail = re.split(r"\n\[\.\.\. (\d+) bytes omitted \.\.\.\]\n", truncated_text)
    assert text.startswith(head)
    assert text.endswith(tail)
    assert len((head + tail).encode()) + int(omitted) == len(text.encode())


@given(st.lists(st.text("a€😀", min_size=1, max_size=9)), st.integers(1, 30), st.integers(1, 30))
def test_retained_output_is_head_and_tail_at_character_boundaries(texts, head, tail):
    log, position, retained_text = "".join(texts).encode(), 0, ""
    for text in texts:
        chunk = OutputChunk(position, STDOUT, text.encode())
        retained_text += "".join(
            part.data.decode()
            for part in OutputRetention(head, tail).get_retained_chunks(chunk, len(log))
        )
        position = chunk.end
    head_and_tail = log[:head].decode(errors="ignore") + log[-tail:].decode(errors="ignore")
    assert retained_text == (log.decode() if len(log) <= head + tail else head_and_tail)
