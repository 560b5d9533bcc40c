"""The `bridgematch` command. A subcommand is imported only when it runs, so `--help` is fast."""

import atexit
import gc
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from bridgematch import __version__
from bridgematch.errors import BridgeError, FitWarning, RowWarning, build_unknown_name_error

COMMANDS = {
    "train": "fit a bridge, and write a run directory",
    "transport": "apply a fitted bridge to a file of samples",
    "annotate": "add velocity, growth and fates to an .h5ad file",
    "evaluate": "compute a fitted bridge's metrics on held-out samples",
    "study": "run an error-accumulation experiment",
    "benchmark": "measure speed and quality",
}
EXAMPLES = """\
  bridgematch train
  bridgematch train method=dsbm_imf data=normal_moons method.eps=0.5 logger=wandb
  bridgematch train -m method.beta=1,10,100 seed=0,1,2
  bridgematch train data=files data.source=a.csv data.target=b.csv output=runs/ab
  bridgematch train resume=runs/ab
  bridgematch transport model=runs/ab input=new.csv output=transported.csv seed=0
  bridgematch evaluate model=runs/ab"""


def run_program() -> None:
    """Run `main` as the only task of this process, which allows process-wide tuning."""
    gc.set_threshold(100_000)  # Each full collection traverses all of torch's objects.
    atexit.register(_skip_interpreter_teardown)  # It runs after the handlers registered later.
    try:
        main()
    except BaseException:
        atexit.unregister(_skip_interpreter_teardown)
        raise


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. An expected failure prints one line and exits with a non-zero status.

    Args:
        arguments: The command's name and its Hydra overrides. The default is `sys.argv[1:]`.
    """
    command, *overrides = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _format_usage())
        return
    try:
        if command not in COMMANDS:
            raise build_unknown_name_error("command", command, COMMANDS)
        from bridgematch.cli.launch import launch_command

        with warnings.catch_warnings():
            warnings.simplefilter("always", FitWarning)
            warnings.simplefilter("always", RowWarning)
            warnings.showwarning = _print_warning
            launch_command(command, overrides)
    except BridgeError as error:
        _exit_with_error(error, str(error), error.exit_status)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        _exit_with_error(error, f"{prefix}{error.strerror or error}.", 1)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if not (
            isinstance(error, MemoryError) or re.search("(out of|allocate) memory", str(error))
        ):
            raise
        _exit_with_error(error, "Out of memory. Use fewer samples, or a smaller batch_size.", 1)
    except KeyboardInterrupt as error:
        _exit_with_error(error, "Interrupted.", 128 + signal.SIGINT)


def _skip_interpreter_teardown() -> None:
    """End a successful command without freeing torch's modules, which takes over a second."""
    if "torch" not in sys.modules:
        return
    from bridgematch.cli.instantiation import has_imported_user_code

    if not has_imported_user_code():  # The user's objects may rely on their finalisers.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _format_usage() -> str:
    commands = "\n".join(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "Learn to transport one distribution to another.\n\n"
        f"usage: bridgematch COMMAND [key=value ...]\n\n{commands}\n\nexamples:\n{EXAMPLES}\n\n"
        "`bridgematch COMMAND --help` lists a command's keys."
    )


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"\nwarning: {message}", file=sys.stderr)


def _exit_with_error(error: BaseException, message: str, exit_status: int) -> NoReturn:
    if os.environ.get("BRIDGEMATCH_TRACEBACK"):
        raise error
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_status)
