"""The command line. This module imports nothing slow, so that --help and a usage error answer at once."""

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import NoReturn

from .. import __version__

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def whole_number(text: str) -> int:
    """A number typed as 1000000, 1_000_000, 1e6, 1M or 2^20, read exactly."""
    plain = text.strip().lower().replace("_", "")
    if power := re.fullmatch(r"(\d{1,3})(?:\^|\*\*)(\d{1,2})", plain):
        return int(power[1]) ** int(power[2])
    if match := re.fullmatch(r"(\d{1,40}(?:\.\d{0,40})?(?:e[+-]?\d{1,2})?)([kmbgt]?)", plain):
        value = Fraction(match[1]) * _SUFFIXES[match[2]]
        if value.denominator == 1:
            return value.numerator
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more, such as 1e9, 1_000_000 or 10B")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpusample", description="Write index files, and check this machine's GPU.")
    parser.add_argument("--version", action="version", version=f"gpusample {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser(
        "generate",
        help="write a shuffle or weighted draws to a .npy file",
        description="Write what the matching sampler yields, unpadded. Run the same command again to continue "
        "after an interruption. Numbers may be typed as 1e9, 1_000_000 or 10B.",
    ).add_argument
    add("n", nargs="?", type=whole_number, metavar="N", help="the number of items to shuffle")
    add("-o", "--output", required=True, help="the .npy file, in which {rank} is the rank; - prints one index a line")
    add("--seed", type=whole_number, default=0, help="default: 0")
    add("--epoch", type=whole_number, default=0, help="default: 0")
    add("--num-samples", type=whole_number, help="for all ranks together; default: one for each item")
    add("--replacement", action=argparse.BooleanOptionalAction, help="default: with for --weights, without for N")
    add("--weights", metavar="FILE", help="draw by the weights in a .npy, .pt, CSV or text file")
    add("--column", help="the weights' column: its name, or its number from 1; default: weight")
    add("--delimiter", help="a character, tab, space or none, where a file leaves it unclear")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or , where a file leaves it unclear")
    add("--skip-lines", type=whole_number, help="the lines above the first weight, where a file leaves it unclear")
    add("--rows", type=whole_number, help="read only so many rows; their full number says that none is a total")
    add("--rank", type=whole_number, help="default: $RANK, as torchrun sets it, or 0")
    add("--world-size", type=whole_number, help="default: $WORLD_SIZE, or 1")
    add("--dtype", choices=["int64", "int32"], default="int64", help="default: int64")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--force", action="store_true", help="replace the output, and delete partial files of other arguments")

    add = commands.add_parser(
        "doctor",
        help="check and time every kernel on this machine",
        description="Hold every kernel to the known answers and to the CPU, and time it. Exits with 1 on a mismatch.",
    ).add_argument
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--count", type=whole_number, default=3_000_000, help="indices for each family; default: 3M")
    add("--json", action="store_true", help="print a report to attach to a bug")
    return parser


def say(message: object) -> None:
    """One line on standard error."""
    print("gpusample:", *str(message).split(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return importlib.import_module(f".{arguments.command}", __name__).run(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush complains too
        return 0
    except KeyboardInterrupt:
        say("interrupted; the same command continues from here")
        return 130
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except (ValueError, TypeError, IndexError, RuntimeError, MemoryError) as error:
        say(f"error: {str(error) or 'out of memory'}")
    return 1
