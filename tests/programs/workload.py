"""Builds, serialises and drops many small objects, as a service does."""

import json
import os


def main() -> None:
    for _ in range(int(os.environ.get("ROUNDS", "20"))):
        table = {str(number): [number] * 9 for number in range(20000)}
        assert len(json.loads(json.dumps(table))) == len(table)


main()
