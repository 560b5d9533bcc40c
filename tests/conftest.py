from dataclasses import dataclass
from functools import partial

import pytest

from bridgematch.cli.main import main
from bridgematch.evaluation.metrics import sample_quality


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as exit_:
            code = exit_.code
        result = CommandResult(code, *capsys.readouterr())
        assert code == status, result.err
        return result

    return run_command


@pytest.fixture
def brief_reports(monkeypatch):
    """Skip a run's figures and shorten its classifier test, which each outlast a small fit."""
    short_test = partial(sample_quality.compute_classifier_auc, tree_count=1)
    monkeypatch.setattr(sample_quality, "compute_classifier_auc", short_test)
    monkeypatch.setattr("bridgematch.runs.train.plot_run", lambda *_: {})
