"""Builds, serialises and drops many small objects, as a service does."""

import json


def main() -> None:
    for _ in range(20):
        table = {str(number): [number] * 9 for number in range(20000)}
        assert len(json.loads(json.dumps(table))) == len(table)


main()
