import json

import pytest

from mstrain.cli import main


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        if status:
            assert not out and err.splitlines()[-1].startswith("mstrain: error: ")
            return err.splitlines()[-1]
        return json.loads(out) if "--json" in arguments else out

    return call
