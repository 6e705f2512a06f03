"""Progress on stderr."""

import sys


class Status:
    """Says what the program is waiting for.

    On a terminal the message sits after the cursor until the next output replaces it. Elsewhere
    each message is a line.
    """

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._showing = False

    def show(self, message: str) -> None:
        if self._terminal:
            # Erase, save the cursor, write dimly without wrapping, and put the cursor back.
            self._write(f"\x1b[K\x1b7\x1b[?7l\x1b[2m {message}...\x1b[0m\x1b[?7h\x1b8")
            self._showing = True
        else:
            self._write(f"{message}...\n")

    def update(self, message: str) -> None:
        """As `show`, for messages too frequent for a log."""
        if self._terminal:
            self.show(message)

    def clear(self) -> None:
        if self._showing:
            self._write("\x1b[K")
            self._showing = False

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)
