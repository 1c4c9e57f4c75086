"""Measures latency and throughput."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass

from bench.options import OPTIONS, scale
from bench.report import format_number


@dataclass
class LatencySamples:
    """Latencies in milliseconds."""

    samples: list

    @property
    def p50(self):
        return statistics.median(self.samples)

    @property
    def p99(self):
        return sorted(self.samples)[round(0.99 * (len(self.samples) - 1))]

    def __str__(self):
        return f"{format_number(self.p50)} / {format_number(self.p99)}"


class OwnDuration(float):
    """The milliseconds that a call measured itself, to exclude its set-up or its transport."""


def get_milliseconds_since(start_time):
    """`start_time` is a value of `time.perf_counter`."""
    return OwnDuration((time.perf_counter() - start_time) * 1000)


async def time_call(call):
    """Await `call()` and return its duration in milliseconds, or the `OwnDuration` it returns."""
    start_time = time.perf_counter()
    result = await call()
    return result if isinstance(result, OwnDuration) else get_milliseconds_since(start_time)


async def measure_interleaved(calls, count=200, pause_seconds=0.02, warm_up_count=5, burst_size=1):
    """Return the `LatencySamples` of every call in `calls`, by name.

    The calls take `count` turns (fewer under `--quick`), so that background load affects all of
    them equally. A turn is a pause and then `burst_size` consecutive calls.
    """
    samples = {name: [] for name in calls}
    # The order is shuffled because a call that follows an expensive one runs with colder caches.
    rng = random.Random(0)
    for _ in range(warm_up_count + max(scale(count), min(count, 3))):
        for name, call in rng.sample(list(calls.items()), len(calls)):
            await asyncio.sleep(pause_seconds)
            samples[name] += [await time_call(call) for _ in range(burst_size)]
    return {
        name: LatencySamples(values[warm_up_count * burst_size :])
        for name, values in samples.items()
    }


async def measure_medians(calls, **options):
    """Like `measure_interleaved`, but return each p50."""
    samples = await measure_interleaved(calls, **options)
    return {name: latencies.p50 for name, latencies in samples.items()}


async def measure_latency(call, **options):
    return (await measure_interleaved({"": call}, **options))[""]


async def _measure_window(calls, seconds):
    async def run_client(call):
        call_count = 0
        while time.perf_counter() < start_time + seconds:
            await call()
            call_count += 1
        return call_count

    start_time = time.perf_counter()
    counts = await asyncio.gather(*map(run_client, calls))
    return sum(counts) / (time.perf_counter() - start_time)


async def measure_throughput(calls_by_name):
    """Return calls per second by name. Every call in a name's list runs in a concurrent loop.

    The result is the median of several interleaved windows, after one warm-up window.
    """
    window_count, seconds = (3, 0.2) if OPTIONS.is_quick else (5, 0.4)
    samples = {name: [] for name in calls_by_name}
    for _ in range(window_count + 1):
        for name, calls in calls_by_name.items():
            samples[name].append(await _measure_window(calls, seconds))
            await asyncio.sleep(seconds / 4)
    return {name: statistics.median(values[1:]) for name, values in samples.items()}
