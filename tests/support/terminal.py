"""A pseudo-terminal for typing at the program."""

import fcntl
import os
import re
import select
import termios
import time
from contextlib import contextmanager
from pathlib import Path

# Only a hang takes this long.
PATIENCE_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


class Terminal:
    def __init__(self, process, descriptor):
        self._process = process
        self._descriptor = descriptor
        self._unread = b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, pattern):
        """What is shown up to the end of the next match."""
        while not (match := re.search(pattern.encode(), self._unread)):
            ready, _, _ = select.select([self._descriptor], [], [], PATIENCE_SECONDS)
            assert ready, f"{pattern} did not appear after {self._unread[-500:]}"
            try:
                self._unread += os.read(self._descriptor, 1 << 16)
            except OSError:
                raise AssertionError(f"the program ended after {self._unread[-500:]}") from None
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown.decode().replace("\r", "")

    def read_to_prompt(self):
        """What is shown until the line editor waits for keys again."""
        shown = self.read_until(r"\n>>> ")
        wait_until(lambda: not termios.tcgetattr(self._descriptor)[3] & termios.ICANON)
        return shown

    def say(self, keys):
        self.type(keys + "\r")
        return self.read_to_prompt()

    def wait_until_idle(self):
        """Returns once the program is asleep, waiting for a key."""
        status = Path(f"/proc/{self._process.pid}/status")
        wait_until(lambda: "(sleeping)" in status.read_text())

    def terminate(self):
        self._process.terminate()

    def exit_status(self):
        return self._process.wait(PATIENCE_SECONDS)


@contextmanager
def on_terminal(kbit, *arguments):
    """Starts the program with a terminal of its own, on which Ctrl-C raises SIGINT."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, 400))
    try:
        with kbit.with_variables(TERM="xterm", NO_COLOR=1, LC_ALL="C", EDITRC=os.devnull).start(
            *arguments,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        ) as process:
            os.close(theirs)
            yield Terminal(process, ours)
    finally:
        os.close(ours)
