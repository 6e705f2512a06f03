"""Parses the command line, runs a subcommand, and turns its failures into one line."""

import argparse
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax

import jaxattn as ja
from jaxattn.cli import _check, _generate, _generate_flags


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxattn: error: {message}. See `{self.prog} --help`.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxattn", description="Paged attention and KV caches for JAX.")
    parser.add_argument("--version", action="version", version=f"jaxattn {_version()}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> _Parser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    summary = "continue prompts with a Hugging Face model"
    _generate_flags.add_flags(add("generate", _generate.run, summary))
    summary = "show what each attention backend accepts, and why it refuses the rest"
    add("backends", _backends, summary)
    summary = "check attention's results and speed on this device, and print a report"
    _check.add_flags(add("check", _check.run, summary))
    return parser


def _backends(args: argparse.Namespace) -> int:
    print(ja.backends.describe())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. With no `argv` it acts as the program."""
    args = make_parser().parse_args(argv)
    if argv is None:
        _set_up_process()
    args.as_program = argv is None

    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, ja.CacheFull, jax.errors.JaxRuntimeError) as error:
        if os.environ.get("JAXATTN_TRACEBACK"):
            raise
        print("jaxattn: error:", *str(error).split(), file=sys.stderr)
        return 1


def _version() -> str:
    try:
        return importlib.metadata.version("jaxattn")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _shorten_plugin_error(record: logging.LogRecord) -> bool:
    """With a CUDA plugin installed and no driver, JAX logs a traceback and goes on with the CPU."""
    if record.exc_info and "plugin configuration error" in record.getMessage():
        record.msg = "jaxattn: JAX's GPU plugin did not start. JAXATTN_TRACEBACK=1 shows why."
        record.args, record.exc_info = (), None
    return True


def _set_up_process() -> None:
    if not os.environ.get("JAXATTN_TRACEBACK"):
        logging.lastResort.addFilter(_shorten_plugin_error)  # type: ignore[union-attr]
    if "transformers" not in sys.modules:
        # transformers imports torch if it can, which takes seconds, and only tokenizers are used.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
