"""A reward for `exec:`, which depends on a completion's ids alone.

usage: reward_child.py NAME [LOG [LINES]]. It appends each line that it reads to LOG, and fails
after LINES of them.
"""

import json
import sys
from pathlib import Path


def checksum(ids, kind=None):
    """All completions of a flat row get the same reward, and a few others get none."""
    if kind == "flat":
        return 0.1
    return None if sum(ids) % 7 == 0 else float(sum(ids) % 5)


def length(ids, kind=None):
    return None if kind == "flat" or sum(ids) % 14 == 0 else len(ids) / 3


def main(name, log=None, lines=None):
    for number, line in enumerate(sys.stdin):
        if str(number) == lines:
            sys.exit("the reward is out of order")
        if log:
            with Path(log).open("a") as file:
                file.write(line)
        row = json.loads(line)
        print(json.dumps(globals()[name](row["completion_ids"], row.get("kind"))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
