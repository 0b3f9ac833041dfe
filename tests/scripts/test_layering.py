"""The lint that keeps folders in order."""

from pathlib import Path

import pytest

from scripts.layering import violations


@pytest.mark.parametrize(
    ("file", "include", "allowed"),
    [
        ("src/nn/a.cpp", '"base/log.h"', True),
        ("src/nn/deep/a.cpp", '"nn/a.h"', True),
        ("src/base/a.h", '"kbit/error.h"', True),
        ("src/base/a.h", "<sys/mman.h>", True),
        ("tests/base/a.cpp", '"nn/a.h"', True),
        ("src/base/a.h", '"nn/a.h"', False),
        ("src/base/a.h", "<nn/a.h>", False),
        ("src/base/a.h", '"base/../nn/a.h"', False),
        ("src/cli/a.cpp", '"nn/a.h"', False),
        ("src/stray/a.cpp", "<vector>", False),
        ("include/kbit/a.h", '"base/log.h"', False),
    ],
)
def test_includes(tmp_path, file, include, allowed):
    (tmp_path / "CMakeLists.txt").write_text("set(KBIT_FOLDERS base nn\n  cli)")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"#include {include}\n")
    assert len(list(violations(tmp_path, [Path(file)]))) == (0 if allowed else 1)
