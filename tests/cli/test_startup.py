"""The commands import only what they need."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [[], ["transport", "--help"]])
def test_help_imports_no_torch(arguments):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "from bridgematch.cli.main import main; main()"
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert "model" in output and output.endswith("False\n")
