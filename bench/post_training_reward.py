"""GRPO's reward in the benchmark: a checksum of the ids. Run as a program, it serves `exec:`."""

import json
import sys


def checksum(ids: list[int]) -> float:
    return sum(ids) % 997 / 997


if __name__ == "__main__":
    for line in sys.stdin:
        print(checksum(json.loads(line)["completion_ids"]), flush=True)
