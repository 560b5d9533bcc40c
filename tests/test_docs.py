"""The manual's Python examples run, its links resolve, and its commands compose."""

import json
import pkgutil
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import sample_gaussians
from hydra import compose, initialize_config_dir

import bridgematch as bm
from bridgematch.cli.overrides import build_hydra_arguments
from bridgematch.conf_files import CONF

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=get_page_id
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in find_code_blocks(page, "python"):
        exec(code, names)
    assert "assert " in "".join(find_code_blocks(page, "python"))


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve_and_commands_compose(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    with initialize_config_dir(str(CONF)):
        for line in lines:
            arguments = shlex.split(line, comments=True)
            if arguments[:1] == ["bridgematch"] and not {"-m", "--help", "--config-dir"} & set(
                arguments
            ):
                assert compose(
                    arguments[1], build_hydra_arguments(arguments[1], arguments[2:])
                ).device


@pytest.mark.slow
def test_new_method_example_fits_both_directions(tmp_path, monkeypatch):
    method_config = find_code_blocks(ROOT / "docs/guides/extending.md", "yaml")[-1]
    shutil.copytree(CONF, tmp_path / "conf")
    (tmp_path / "conf/method/two_way_reflow.yaml").write_text(method_config)
    monkeypatch.setattr("bridgematch.conf_files.CONF", tmp_path / "conf")
    source, target = sample_gaussians(1, 2, 2000)
    settings = {"steps": 100, "batch_size": 256, "width": 16, "iterations": 2, "pairs": 2000}
    bridge = bm.fit(source, target, "two_way_reflow", **settings)
    assert bridge.transport(source).std() == pytest.approx(2, rel=0.1)
    assert bridge.transport(target, reverse=True).std() == pytest.approx(1, rel=0.1)


@pytest.mark.slow
def test_custom_project_example_runs_from_the_command_line(cli, monkeypatch):
    page = ROOT / "docs/guides/extending.md"
    for code in [find_code_blocks(page, "python")[0], *find_code_blocks(page, "yaml")]:
        path = Path(code.splitlines()[0].removeprefix("# "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", np.array([[1.0, 0], [0, -1]]))
    for line in find_code_blocks(page, "sh")[0].splitlines():
        cli(*shlex.split(line)[1:])
    sys.modules.pop("my_code")
    np.testing.assert_allclose(np.load("y.npy"), [[3, 0], [0, -3]], atol=0.7)
    assert json.loads(Path("runs/rings/metrics.json").read_text())["energy_distance"] < 0.1


def test_api_reference_lists_every_export_with_a_docstring():
    names = re.findall(r"^::: (\S+)", (ROOT / "docs/reference/api.md").read_text("utf-8"), re.M)
    assert {f"bridgematch.{name}" for name in bm.__all__} <= set(names)
    assert [name for name in names if not pkgutil.resolve_name(name).__doc__] == []
