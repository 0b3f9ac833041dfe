"""A reward for `exec:`, which favours completions of few words."""

import json
import sys

for line in sys.stdin:
    row = json.loads(line)
    print(1 / (1 + len(row["completion"].split())))
