"""The settings of a stored run may lack keys that were added after it began."""

import pytest

from bridgematch.config import compose_method_settings, restore_method_settings


@pytest.mark.parametrize("name", ["dsbm_imf", "custom_name"])
def test_missing_required_key_gets_its_default(name):
    expected = compose_method_settings("dsbm_imf", {}).replace_values(name=name)
    values = expected.to_record()
    del values["batch_size"], values["lr"]
    assert restore_method_settings(values).to_record() == expected.to_record()


def test_stored_value_takes_precedence_over_its_default():
    values = compose_method_settings("light_sb", {"lr": 0.5}).to_record()
    assert restore_method_settings(values).lr == 0.5
