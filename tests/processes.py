"""Subprocesses that fork from a server which has already imported torch and Lightning."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 240
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["bridgematch.runs.train", "bridgematch.cli.launch", "ot"])


class Python:
    """Starts `python *arguments` in the working directory, with further environment variables."""

    def __init__(self, *arguments, **environment):
        self.log_directory = tempfile.TemporaryDirectory()
        options = arguments, os.environ | environment, Path.cwd(), self.log_directory.name
        self.process = CONTEXT.Process(target=_run_python, args=options)
        self.process.start()

    def wait(self):
        """Return the exit status, and store the process's output in `out` and `err`."""
        self.process.join(TIMEOUT_SECONDS)
        self.process.kill()
        with self.log_directory as directory:
            self.out, self.err = (Path(directory, name).read_text() for name in "12")
        return self.process.exitcode


def _run_python(arguments, environment, working_directory, log_directory):
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(Path(log_directory, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    is_module = arguments[0] == "-m"
    sys.argv = list(arguments[is_module:])
    if is_module:
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")
