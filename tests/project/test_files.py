"""A file that is being written replaces the old one whole, or not at all."""

import pytest

from stagegrad._files import replacing


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "plan.json").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as draft:
        draft.write_text("ne")
        raise OSError("full")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_link_and_the_permissions_stay(tmp_path):
    (path := tmp_path / "plan.json").write_text("old")
    path.chmod(0o640)
    (link := tmp_path / "latest.json").symlink_to(path)
    with replacing(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )
