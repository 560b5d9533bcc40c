"""The entry point of `python -m bridgematch`."""

from bridgematch.cli.main import run_program

run_program()
