"""Times contenders in interleaved rounds, so that background load affects all of them equally."""

import statistics
import time
from dataclasses import dataclass

BASELINE = "one server"
_SLICE_SECONDS = 0.03


@dataclass
class Measurement:
    workload: str
    seconds: float
    """The baseline's median time for one call."""
    ratios: dict
    """For each other contender, the median ratio of its time to the baseline's, or the reason that it has none."""


def _measure_call_time(operation):
    start_time, call_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < _SLICE_SECONDS:
        operation()
        call_count += 1
    return elapsed / call_count


def _capture_result(operation):
    try:
        return repr(operation())
    except Exception as error:  # A peer that can't run a workload is a result too.
        return error


def measure_workload(workload, contenders, *, peers=(), check=None):
    """Time `contenders`, which maps names to functions.

    Each result, or that of `check`, must first equal the baseline's.
    """
    results = {name: _capture_result((check or contenders)[name]) for name in contenders}
    if isinstance(results[BASELINE], Exception):
        raise results[BASELINE]
    excluded = {}
    for name, result in results.items():
        if result != results[BASELINE] and name not in peers:
            raise AssertionError(f"{workload}: {name} gave {str(result)[:300]}, not {results[BASELINE][:300]}")
        if result != results[BASELINE]:
            excluded[name] = "fails" if isinstance(result, Exception) else "wrong"
    timed = {name: operation for name, operation in contenders.items() if name not in excluded}
    slowest = max(map(_measure_call_time, timed.values()))
    round_count = 21 if slowest < 0.02 else 7 if slowest < 0.5 else 3
    rounds = [{name: _measure_call_time(operation) for name, operation in timed.items()} for _ in range(round_count)]
    ratios = {name: statistics.median(times[name] / times[BASELINE] for times in rounds) for name in timed}
    baseline_seconds = statistics.median(times[BASELINE] for times in rounds)
    return Measurement(
        workload, baseline_seconds, {name: (ratios | excluded)[name] for name in contenders if name != BASELINE}
    )


def format_duration(seconds):
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 0.001
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 1
        else f"{seconds:.1f} s"
    )


def print_table(measurements, columns):
    """Print `measurements` as a Markdown table, each row as soon as it is measured, and return them."""
    print(f"| Workload | One server | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}", flush=True)
    printed = []
    for measurement in measurements:
        cells = [measurement.ratios.get(column, "") for column in columns]
        formatted = [f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells]
        print(
            f"| {measurement.workload} | {format_duration(measurement.seconds)} | {' | '.join(formatted)} |", flush=True
        )
        printed.append(measurement)
    print()
    return printed
