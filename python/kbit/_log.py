"""Messages and progress go to `sys.stderr`, which a notebook shows under its cell."""

import atexit
import sys
from typing import Literal

from kbit import _native

_LABELS = {"debug": "debug: ", "warning": "warning: ", "error": "error: "}
#: The length of the status line that is being shown.
_shown = 0


def show(kind: str, message: bytes) -> None:
    """`kind` is a level, or "status" for a line that the next one replaces."""
    global _shown
    text = _LABELS.get(kind, "") + message.decode(errors="replace")
    if sys.stderr is None or not (text or _shown):
        return
    # Notebooks know no escape sequence for clearing a line.
    line = "\r" + text.ljust(_shown) if _shown else text
    _shown = len(text) if kind == "status" else 0
    sys.stderr.write(line + ("\n" if kind != "status" else "" if text else "\r"))
    sys.stderr.flush()


def set_log_level(level: Literal["info", "warning", "error"]) -> None:
    """Hides the messages below `level`. Progress is shown only at "info", the default."""
    _native.set_log_level(level)


def install() -> None:
    in_notebook = "ipykernel" in sys.modules
    _native.route_log(True, in_notebook or (sys.stderr is not None and sys.stderr.isatty()))
    atexit.register(_native.route_log, False, False)
