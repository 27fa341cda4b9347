"""`MODE SECONDS` serves made-up requests, and keeps something of each. gunicorn runs `application`."""

import asyncio
import itertools
import sys
import threading
import time

seen = []


def remember(number):
    seen.append({"id": number, "path": "/item/%d" % number})


def handle(number):
    scratch = [str(index) for index in range(20)]
    remember(number)
    return len(scratch)


def plain(end):
    while time.time() < end:
        for _ in range(200):
            handle(len(seen))
        time.sleep(0.01)


async def task(end):
    while time.time() < end:
        for _ in range(200):
            handle(len(seen))
        await asyncio.sleep(0.01)


def in_task(end):
    thread = threading.Thread(target=lambda: asyncio.run(task(end)))
    thread.start()
    thread.join()


def keep_array(numpy):
    seen.append(numpy.ones(4096))


def arrays(end):
    import numpy

    end = after_start_up(end)
    while time.time() < end:
        numpy.arange(20_000).sum()
        keep_array(numpy)
        time.sleep(0.005)


def beside_cache(end):
    cache = {}
    for number in itertools.count():
        cache[number % 10_000] = [f"{number} {part}" * 5 for part in range(5)]
        if number % 2:
            remember(number)
        if number % 200 == 0:
            time.sleep(0.01)
        if time.time() > end:
            break


def application(environment, start_response):
    for _ in range(200):
        handle(len(seen))
    start_response("200 OK", [])
    return [b"done"]


def after_start_up(end):
    """Puts the end off if starting was slow, since a run is judged by its whole life."""
    with open("/proc/self/stat") as stat:
        started = int(stat.read().rsplit(")")[-1].split()[19]) / 100
    return max(end, time.time() + 9 * (time.clock_gettime(time.CLOCK_BOOTTIME) - started))


if __name__ == "__main__":
    print("ready", flush=True)
    globals()[sys.argv[1]](after_start_up(time.time() + float(sys.argv[2])))
