"""The `ep-moe` command. Each verb is a module with `add_arguments` and `main`."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

import ep_moe
from ep_moe.cli import balance, bench, check, limits, plan, run, train

_VERBS = {"plan": plan, "run": run, "train": train, "check": check, "bench": bench, "balance": balance}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ep-moe", description=ep_moe.__doc__)
    parser.add_argument("--version", action="version", version=f"ep-moe {ep_moe.__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, module in _VERBS.items():
        verb = verbs.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(verb)
        verb.add_argument("--traceback", action="store_true", help="show the traceback of an error")
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may answer in a script that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    log, to_stderr = logging.getLogger("ep_moe"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(to_stderr)
    try:
        limits.require_limits(args)
        return _VERBS[args.verb].main(args)
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        if args.traceback:
            raise
        print(f"ep-moe {args.verb}: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(to_stderr)
