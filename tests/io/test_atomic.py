"""When an atomic write flushes its file to disk."""

import pytest

from bridgematch.io.atomic import replace_atomically


@pytest.mark.parametrize("flush_new_file, expected_counts", [(True, [1, 2]), (False, [0, 1])])
def test_replacement_is_always_flushed(tmp_path, monkeypatch, flush_new_file, expected_counts):
    descriptors, counts = [], []
    monkeypatch.setattr("os.fsync", descriptors.append)
    for text in ("old", "new"):
        with replace_atomically(tmp_path / "file", flush_new_file) as path:
            path.write_text(text)
        counts.append(len(descriptors))
    assert counts == expected_counts and (tmp_path / "file").read_text() == "new"
