"""Where a case's CPU goes: the package of the innermost frame, sampled on a CPU timer."""

import gc
import signal
import time
from collections import Counter

_GROUPS = {
    "agentloop": ("agentloop", "dataclasses"),
    "aiohttp": ("aiohttp", "yarl", "multidict", "aiohappyeyeballs", "propcache"),
    "asyncio, anyio and sockets": ("asyncio", "anyio", "sniffio", "selectors", "socket"),
}
_GROUP_OF = {package: group for group, packages in _GROUPS.items() for package in packages}
GARBAGE = "garbage collection"


async def shares(action):
    """Percentages. A frame of another package counts for the nearest known one that called it."""
    seconds, last = Counter(), time.process_time()

    def sample(number, frame):
        nonlocal last
        if frame.f_code is collecting.__code__:
            return
        while frame and not (group := _GROUP_OF.get(_package_of(frame))):
            frame = frame.f_back
        now = time.process_time()
        seconds[group], last = seconds[group] + now - last, now

    def collecting(phase, info):
        nonlocal last, began
        if phase == "start":
            began = time.process_time()
        else:
            spent = time.process_time() - began
            seconds[GARBAGE], last = seconds[GARBAGE] + spent, last + spent

    began = 0
    gc.callbacks.append(collecting)
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    await action()
    signal.setitimer(signal.ITIMER_PROF, 0)
    gc.callbacks.remove(collecting)
    return {group: 100 * seconds[group] / seconds.total() for group in (*_GROUPS, GARBAGE)}


def _package_of(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]
