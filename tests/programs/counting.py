"""Builds and serialises small objects without end, and counts its rounds in a file."""

import itertools
import json
import mmap
import struct
import sys


def main() -> None:
    with open(sys.argv[1], "r+b") as file:
        counter = mmap.mmap(file.fileno(), 8)
    for done in itertools.count():
        table = {str(number): [number] * 9 for number in range(100)}
        assert len(json.loads(json.dumps(table))) == len(table)
        counter[:] = struct.pack("q", done)


main()
