"""Python programs whose stacks are known. The first argument names one."""

import asyncio
import ctypes
import os
import sys
import threading
import time
import tracemalloc

kept = []


def mark():
    """Keeps a block of a new size, and prints that size with the stack as Python itself sees it."""
    frame, stack = sys._getframe(1), []
    while frame:
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name)
        stack.insert(0, f"{os.path.basename(code.co_filename)}:{name}:{frame.f_lineno}")
        frame = frame.f_back
    size = 1_000_000 + 1000 * len(kept)
    kept.append(bytearray(size))
    print(size, ";".join(stack), flush=True)
    return 0


class Größe:
    def __init__(self):
        mark()

    @property
    def 值(self):
        return mark()


def generator():
    yield [mark() for _ in range(1)]


async def inner():
    await asyncio.sleep(0)
    mark()


async def outer():
    await inner()


def recurse(depth):
    return recurse(depth - 1) if depth else mark()


def shapes():
    Größe().值
    list(generator())
    sorted([1], key=lambda _: sorted([2], key=lambda _: mark()))
    asyncio.run(outer())
    recurse(20)
    thread = threading.Thread(target=mark)
    thread.start()
    thread.join()
    try:
        raise ValueError
    except ValueError:
        max(
            0,
            mark(),
        )
    # Each of these is freed before the next is compiled, which then takes its addresses.
    for number in range(10):
        exec(compile("\n" * 100 * number + "mark()", f"made{number}", "exec"))
    os._exit(0)


def corrupt():
    """Allocates while the chain of frames is a loop, and while it leads to garbage. Needs Python 3.11."""
    frame = ctypes.c_uint64.from_address(id(sys._getframe()) + 24).value
    caller = ctypes.c_uint64.from_address(frame + 48)
    right, garbage = caller.value, ctypes.create_string_buffer(bytes(range(256)) * 4)
    for wrong in [frame, 8, 1 << 46, (1 << 64) - 1, ctypes.addressof(garbage), id(None)]:
        caller.value = wrong
        kept.append(bytearray(100_000))
        caller.value = right
    print("unharmed", flush=True)
    os._exit(0)


def allocator():
    struct = (ctypes.c_uint64 * 5)()
    ctypes.pythonapi.PyMem_GetAllocator(2, struct)
    return list(struct)


def grow_until_sampled(original):
    while allocator()[1] == original[1]:
        kept.append([str(number) for number in range(1000)])


def churn_until(is_done):
    while not is_done():
        [str(number) for number in range(1000)]


def wrapped():
    """Starts tracemalloc while its objects are sampled, and waits for its allocator to be put back."""
    original = allocator()
    print("ready", flush=True)
    input()
    grow_until_sampled(original)
    tracemalloc.start()
    for _ in range(700):
        [str(number) for number in range(1000)]
    tracemalloc.stop()
    churn_until(lambda: allocator()[1] == original[1])
    grow_until_sampled(original)
    print("ready", flush=True)
    sys.stdin.read()
    churn_until(lambda: allocator() == original)
    print("unharmed")


def spin():
    while True:
        sum(range(1000))


def nap():
    while True:
        time.sleep(0.02)


def wait_for_good(event):
    event.wait()


def sampled():
    for target, arguments in [(spin, ()), (nap, ()), (wait_for_good, (threading.Event(),))]:
        threading.Thread(target=target, args=arguments, daemon=True).start()
    time.sleep(0.2)
    print("ready", flush=True)
    sys.stdin.read()


globals()[sys.argv[1]]()
