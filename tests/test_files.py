import pytest

from mstrain import files


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "model.ms").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("model.ms", b"old")]


def test_a_private_file_behind_a_link_stays_private_and_linked(tmp_path):
    (path := tmp_path / "model.ms").touch(0o600)
    (link := tmp_path / "latest.ms").symlink_to(path)
    files.write_bytes(link, b"new")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_an_error_names_the_path_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/model\.ms'"):
        files.write_bytes(tmp_path / "missing" / "model.ms", b"")
