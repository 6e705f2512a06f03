"""`jaxattn backends`."""

import argparse
from typing import Any

import jaxattn as ja


def register(subparsers: Any) -> None:
    summary = "show what each attention backend accepts, and why it refuses the rest"
    subparsers.add_parser("backends", help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    print(ja.backends.describe())
    return 0
