"""A user's config directory adds methods, data, loggers, callbacks and experiments."""

import shlex
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import Affine, sample_gaussians
from run_helpers import TINY_RUN, assert_same_run, interrupt_run

import bridgematch as bm
from bridgematch import conf_files, methods

pytestmark = pytest.mark.usefixtures("brief_reports")
FILES = {
    "custom/method/gated.yaml": """
        defaults: [icfm, _self_]
        name: gated
        network: {_target_: my_code.Gated, width: 12}
        optimiser: {_target_: torch.optim.Adam, lr: 0.02}
        steps: 120
    """,
    "custom/data/wide.yaml": """
        source: {_target_: my_code.sample_gaussian, std: 1}
        target: {_target_: my_code.sample_gaussian, std: 2}
    """,
    "custom/experiment/brief.yaml": """
        # @package _global_
        defaults: [{override /method: icfm}, {override /preset: patches}, {override /data: shapes}]
        data: {rows: 40}
        method: {steps: 3, depth: 3, lr: 0.01, width: 8}
    """,
    "custom/experiment/child.yaml": """
        # @package _global_
        defaults: [/experiment/brief, _self_]
        size: 8
        method: {width: "${size}"}
        trainer: {_target_: lightning.pytorch.Trainer, gradient_clip_val: 1.0}
    """,
    "custom/experiment/custom.yaml": """
        defaults: [shift, _self_]
        name: custom
        iterations: 2
    """,
    "custom/logger/second.yaml": "{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}",
    "custom/callbacks/early.yaml": """
        stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss, min_delta: 9}
    """,
    "my_code.py": """
        from helpers import Affine as Gated, sample_gaussians
        def sample_gaussian(std): return sample_gaussians(1, std, 1000, 2)[std > 1]
    """,
}
CUSTOM_RUN = ["--config-dir", "custom", "method=gated", "data=wide"]


@pytest.fixture(autouse=True)
def config_directory(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.replace("\n        ", "\n").strip() + "\n")
    yield
    sys.modules.pop("my_code", None)


def test_custom_method_trains_and_transports(cli):
    cli(
        "train",
        *CUSTOM_RUN,
        "logger=second",
        "trainer.gradient_clip_val=1.0",
        "method.network.width=20",
        "output=run",
    )
    x = sample_gaussians(1, 1, 1000, 2)[0]
    bridge = bm.load("run", network=Affine(20))
    assert bridge.settings["name"] == "gated" and np.abs(bridge.transport(x) - 2 * x).mean() < 0.15
    assert pd.read_csv("logs/lightning_logs/version_0/metrics.csv").step.tolist() == [50, 100, 120]

    np.save("x.npy", x)
    arguments = ["transport", "model=run", "input=x.npy", "output=y.npy"]
    assert "network={_target_" in cli(*arguments, status=1).err
    cli(*arguments, "network={_target_:my_code.Gated,width:20}")
    np.testing.assert_array_equal(np.load("y.npy"), bridge.transport(x))


def test_callbacks_come_from_a_file_or_the_command_line(cli):
    saver = "callbacks.save={_target_:lightning.pytorch.callbacks.ModelCheckpoint,filename:best}"
    cli("train", *CUSTOM_RUN, "callbacks=early", saver, "validation=0.2", "output=run")
    assert pd.read_csv("run/metrics.csv").step.max() == 4 * 6
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["best.ckpt"]


@pytest.mark.parametrize(
    "override", ["experiment=brief", "+experiment=brief.yaml", "experiment=child"]
)
def test_experiment_file_takes_precedence_over_its_preset(cli, override):
    cli("train", "--config-dir=custom", override, "method.batch_size=8", "output=run")
    settings = bm.load("run").settings
    # The file's lr equals the default of icfm, and differs from the preset's.
    assert [settings[k] for k in ("steps", "lr", "batch_size", "network")] == [3, 0.01, 8, "local"]


def test_custom_method_is_benchmarked_beside_a_built_in_one(cli):
    arguments = [
        "benchmark",
        "--config-dir=custom",
        "methods=[gated,icfm]",
        "seeds=[0]",
        "workers=1",
    ]
    arguments += [
        "suite.tasks=[runner_normal_moons]",
        "suite.shared={steps:100,solver_steps:2,check:false}",
        "output=results",
    ]
    cli(*arguments)
    results = pd.read_csv("results/results.csv").set_index("method")
    # The custom network only rescales its input, so it cannot produce two moons.
    assert results.grid_tv["gated"] > 0.7 > results.grid_tv["icfm"]


def test_custom_study_runs(cli):
    cli("study", "--config-dir", "custom", "experiment=custom", "output=s")
    assert pd.read_csv("s/results.csv").iteration.max() == 2 and Path("s/custom.png").exists()


def test_custom_parts_resume_exactly_only_if_given_again(cli, monkeypatch):
    arguments = [
        *CUSTOM_RUN,
        "trainer.max_epochs=5",
        "trainer.accumulate_grad_batches=2",
        "validation=0.1",
    ]
    cli("train", *arguments, "output=expected")
    stopped = interrupt_run(
        cli, monkeypatch, [*arguments, "output=resumed"], signal.SIGTERM, lambda m: 29
    )
    resume_arguments = shlex.split(stopped.err.partition("Resume with: bridgematch ")[2])
    sys.modules.pop("my_code")
    assert "Give trainer=" in cli("train", "resume=resumed", status=1).err
    assert "give it again" in cli("train", "resume=resumed", *arguments[-3:-1], status=1).err
    assert "my_code" not in sys.modules
    cli(*resume_arguments)
    assert_same_run("expected", "resumed")


@pytest.mark.parametrize(
    "key", ["data.source", "method.network", "method.optimiser", "codec.name", "validation"]
)
def test_target_in_a_run_directory_is_not_imported(cli, monkeypatch, key):
    interrupt_run(cli, monkeypatch, [*TINY_RUN, "output=run"], signal.SIGINT, lambda _: 1)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    group, _, name = key.rpartition(".")
    config.get(group, config)[name] = {"_target_": "my_code.sample_gaussian", "std": 1}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert "cannot cause an import" in cli("train", "resume=run", status=1).err
    assert "my_code" not in sys.modules


@pytest.mark.parametrize(
    "override, message",
    [
        ("method.network._target_=my_code.Gatd", "cannot build my_code.Gatd"),
        ("method.network.depth=2", "unexpected keyword argument 'depth'"),
        ("trainer.max_step=3", "Did you mean max_steps"),
        ("+method.stepz=3", "Did you mean steps"),
    ],
)
def test_invalid_custom_part_is_reported_in_one_line(cli, override, message):
    (line,) = cli("train", *CUSTOM_RUN, override, status=1).err.splitlines()
    assert message in line


FAMILY = """
from bridgematch.maths.fields import Fields
from bridgematch.maths.paths import LinearPath
from bridgematch.methods.base import Method
from bridgematch.methods.settings import MethodSettings
from bridgematch.schema import Count
from bridgematch.training.velocity import VelocityModule
from helpers import Affine

class GainSettings(MethodSettings):
    knots: Count | None

class Gain(Method[GainSettings]):
    family, Settings = "gain", GainSettings

    def resolve(self):
        return self.settings.fill_nulls(knots=4 * self.rows.x_0.shape[1])

    def build(self):
        fields = Fields(Affine(self.settings.knots), "flow")
        optimisation = self.settings.build_optimisation()
        return VelocityModule(fields, LinearPath(), self.sampler(), optimisation)
"""


def test_new_family_needs_one_module_and_one_config_file(tmp_path, monkeypatch):
    Path("family").mkdir()
    Path("family/gain.py").write_text(FAMILY)
    Path("custom/method/gain.yaml").write_text(
        "{name: gain, family: gain, knots: null, steps: 300, batch_size: 256, lr: 0.03}"
    )
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path / "family")])
    shutil.copytree(conf_files.CONF, "custom", dirs_exist_ok=True)
    monkeypatch.setattr(conf_files, "CONF", tmp_path / "custom")
    source, target = map(torch.tensor, sample_gaussians(1, 2, 2000, 2))
    bridge = bm.fit(source, target, "gain")
    assert (
        bridge.settings["knots"] == 8 and (bridge.transport(source) - 2 * source).abs().mean() < 0.1
    )
