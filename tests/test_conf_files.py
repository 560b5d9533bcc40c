"""`fit` composes its defaults with Hydra, without using or changing Hydra's global state."""

import shutil

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from bridgematch import conf_files
from bridgematch.conf_files import compose_command, compose_option
from bridgematch.config import FitSettings


@pytest.fixture
def conf_copy(tmp_path, monkeypatch):
    """A copy of conf/, for which no composition is cached."""
    monkeypatch.setattr(conf_files, "CONF", shutil.copytree(conf_files.CONF, tmp_path / "conf"))
    return conf_files.CONF


def test_composition_leaves_hydra_uninitialised(conf_copy):
    assert compose_option("method", "dsbm_imf")["family"] == "neural"
    assert not GlobalHydra.instance().is_initialized()


def test_composition_works_inside_a_user_application(conf_copy, tmp_path):
    (tmp_path / "method").mkdir()
    (tmp_path / "method/icfm.yaml").write_text("name: user")
    with initialize_config_dir(str(tmp_path)):
        application = GlobalHydra.instance().hydra
        OmegaConf.register_resolver("now", lambda _: "user", replace=True)
        assert compose_option("method", "icfm")["name"] == "icfm"
        assert GlobalHydra.instance().hydra is application
        assert compose("method/icfm").method.name == OmegaConf.create({"t": "${now:x}"}).t == "user"


def test_edited_file_is_composed_again(conf_copy):
    path = conf_copy / "method/custom.yaml"
    for steps in (1, 2):
        path.write_text(f"{{defaults: [icfm, _self_], steps: {steps}}}")
        assert compose_option("method", "custom")["steps"] == steps


def test_changing_a_result_does_not_change_the_defaults():
    compose_option("preset", "faces")["method"].clear()
    assert compose_option("preset", "faces")["method"]


def test_each_keyword_of_fit_is_a_key_of_train():
    assert FitSettings.model_fields.keys() <= compose_command("train").keys()


@pytest.mark.parametrize("name", ["method/dsbm_imf", "data/files", "experiment/shift"])
def test_option_equals_the_result_of_the_public_api(name):
    """`compose_option` calls Hydra's internal modules, so this fails if they change."""
    group, option = name.split("/")
    with initialize_config_dir(str(conf_files.CONF)):
        assert compose_option(group, option) == OmegaConf.to_container(compose(name))[group]
