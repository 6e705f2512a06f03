"""Progress on stderr, kept out of the way of the text on stdout."""

import sys


class Status:
    """Says what the program is waiting for.

    On a terminal the message sits after the cursor until the next output replaces it. Elsewhere
    each message is a line, left out if it would break a line of output in a shared log.
    """

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._showing = False
        self._mid_line = False

    def show(self, message: str) -> None:
        if self._terminal:
            # Erase, save the cursor, write dimly without wrapping, and put the cursor back.
            self._write(f"\x1b[K\x1b7\x1b[?7l\x1b[2m {message}...\x1b[0m\x1b[?7h\x1b8")
            self._showing = True
        elif not self._mid_line:
            self._write(f"{message}...\n")

    def update(self, message: str) -> None:
        """As `show`, for messages too frequent for a log."""
        if self._terminal:
            self.show(message)

    def output(self, text: str) -> None:
        """Writes to stdout at once."""
        self.clear()
        print(text, end="", flush=True)
        self._mid_line = not text.endswith("\n")

    def clear(self) -> None:
        if self._showing:
            self._write("\x1b[K")
            self._showing = False

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)
