"""Reading a paced answer, in which each token holds its number and the time it was written.

The times are those of `time.monotonic_ns`, a clock that every process on a machine shares.
"""

import time

TOKENS_A_SECOND = 50


class Arrivals(list):
    """The pieces of one answer, and when each was appended."""

    def __init__(self):
        self.times = []

    def append(self, piece):
        self.times.append(time.monotonic_ns())
        super().append(piece)

    def delays(self, count):
        """Each token's milliseconds from the server's write. It fails on a wrong answer."""
        tokens = [
            (*map(int, token.split("@")), arrived)
            for piece, arrived in zip(self, self.times, strict=True)
            for token in piece.split()
        ]
        if [number for number, _, _ in tokens] != list(range(count)):
            raise AssertionError(f"Expected {count} tokens in order: {''.join(self)[:300]!r}")
        return [(arrived - written) / 1e6 for _, written, arrived in tokens]


def token(number):
    return b" %d@%d" % (number, time.monotonic_ns())


def percentile(values, share):
    return sorted(values)[min(len(values) * share // 100, len(values) - 1)]


def delay_figures(answers):
    """Of a list of delays for each answer."""
    every, first = [delay for delays in answers for delay in delays], [d[0] for d in answers]
    return {
        "p50": percentile(every, 50),
        "p99": percentile(every, 99),
        "first p50": percentile(first, 50),
        "first p99": percentile(first, 99),
    }
