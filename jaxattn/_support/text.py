"""Turns the bytes of a user's file into text."""

import json


def to_text(data: bytes, name: object, errors: str = "strict") -> str:
    """Reads UTF-8, -16 or -32, with or without a byte-order mark. `errors` is `bytes.decode`'s."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
        raise ValueError(
            f"line {line} of {name} is not {error.encoding}. Save it as UTF-8."
        ) from None
