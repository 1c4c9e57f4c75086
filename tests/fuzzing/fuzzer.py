"""Runs a parser on mutated inputs, and detects crashes, hangs and unbounded allocations."""

import asyncio
import inspect
import random
import resource
import signal
import traceback
import tracemalloc
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from tests.fuzzing.mutations import generate_input

# CPU time does not depend on the machine's load. Only a blocked parser reaches the other timeout.
CPU_TIMEOUT_SECONDS = 3
BLOCKED_TIMEOUT_SECONDS = 60
# The limit on a call's peak memory. A parser may create a Python object for every input byte.
BASE_ALLOCATION_BYTES = 4 * 2**20
ALLOCATION_PER_INPUT_BYTE = 500
# Beyond this an allocation fails, so that a faulty parser cannot exhaust the machine's memory.
ADDRESS_SPACE_MARGIN_BYTES = 2**30


@dataclass
class Target:
    """`parse` takes bytes, and may be a coroutine function.

    It rejects an input by raising one of `declared_errors` or by returning False. It must accept
    every one of `samples`. `codec` is their msgspec format, if they have one.
    """

    parse: Callable[[bytes], Any]
    samples: Sequence[bytes]
    declared_errors: tuple[type[Exception], ...] = ()
    codec: Any = None
    input_count: int = 150
    """The number of mutated inputs in the short run."""

    @property
    def name(self):
        return self.parse.__name__


class Finding(NamedTuple):
    kind: str
    """`crash`, `hang` or `allocation`."""
    description: str
    data: bytes

    def __repr__(self):
        return f"{self.kind}: {self.description}; {len(self.data)} bytes: {self.data[:300]!r}"


@dataclass
class Report:
    accepted_count: int = 0
    rejected_count: int = 0
    findings: list[Finding] = field(default_factory=list)
    """The first finding of each kind at each source line."""


class _Timeout(KeyboardInterrupt):
    """Neither `except Exception` nor asyncio catches this."""


def _raise_timeout(*_):
    raise _Timeout


@contextmanager
def _limit_time(timer, signal_number, seconds):
    """Raise `_Timeout` after `seconds`. Afterwards restore `timer`, which pytest-timeout uses."""
    previous_handler = signal.signal(signal_number, _raise_timeout)
    previous_timer = signal.setitimer(timer, seconds)
    try:
        yield
    finally:
        signal.setitimer(timer, *previous_timer)
        signal.signal(signal_number, previous_handler)


@contextmanager
def _trace_and_limit_memory():
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + ADDRESS_SPACE_MARGIN_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, previous_limits[1]))
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


def is_accepted(target, data):
    """Whether `target` accepts `data`. An undeclared exception propagates, from any task."""
    task_errors = []
    try:
        if inspect.iscoroutinefunction(target.parse):
            with asyncio.Runner() as runner:
                loop = runner.get_loop()
                loop.set_exception_handler(lambda _, context: task_errors.append(context))
                result = loop.run_until_complete(target.parse(data))
        else:
            result = target.parse(data)
    except target.declared_errors:
        result = False
    if task_errors:
        raise task_errors[0].get("exception") or RuntimeError(task_errors[0]["message"])
    return result is not False


def _describe_error(error):
    """Name `error` and the innermost line of the product, or else of any code, that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if "/src/workbridge/" in frame.filename] or frames)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"


def _run_input(target, data, report, cpu_timeout, blocked_timeout):
    """Count the result in `report`, and return the kind and the description of any finding."""
    tracemalloc.clear_traces()
    try:
        with (
            _limit_time(signal.ITIMER_PROF, signal.SIGPROF, cpu_timeout),
            _limit_time(signal.ITIMER_REAL, signal.SIGALRM, blocked_timeout),
        ):
            was_accepted = is_accepted(target, data)
    except _Timeout as error:
        return "hang", _describe_error(error)
    except MemoryError as error:
        return "allocation", _describe_error(error)
    except Exception as error:
        return "crash", _describe_error(error)
    report.accepted_count += was_accepted
    report.rejected_count += not was_accepted
    peak_bytes = tracemalloc.get_traced_memory()[1]
    if peak_bytes > BASE_ALLOCATION_BYTES + ALLOCATION_PER_INPUT_BYTE * len(data):
        return "allocation", "the peak memory exceeds the limit for this input size"
    return None


def run_inputs(
    target, inputs, cpu_timeout=CPU_TIMEOUT_SECONDS, blocked_timeout=BLOCKED_TIMEOUT_SECONDS
):
    """Run `target` on its samples and then on `inputs`, up to the first hang."""
    for sample in target.samples:  # This also loads lazy imports, which must not be measured.
        assert is_accepted(target, sample), f"{target.name} rejects its sample {sample!r}"
    report = Report()
    with _trace_and_limit_memory():
        for data in inputs:
            result = _run_input(target, data, report, cpu_timeout, blocked_timeout)
            if result and result not in [finding[:2] for finding in report.findings]:
                report.findings.append(Finding(*result, data))
                if result[0] == "hang":
                    break
    return report


def fuzz_target(target, seed=0, scale=1, **timeouts):
    """Run `target` on `scale` times its `input_count` inputs, which `seed` determines."""
    rng = random.Random(f"{seed} {target.name}")
    indexes = range(target.input_count * scale)
    inputs = (generate_input(target.samples, target.codec, rng) for _ in indexes)
    return run_inputs(target, inputs, **timeouts)
