"""Executes the code blocks of the self-play page, with a short training run."""

import io
import re
import shlex
from pathlib import Path

from latentzero.cli import main

PAGE_TEXT = (Path(__file__).parents[1] / "docs" / "self-play.md").read_text(encoding="utf-8")


def test_commands_and_code_run(tmp_path, monkeypatch, capsys):
    commands, *sources = re.findall(r"```\w+\n(.*?)```", PAGE_TEXT, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join("012345678")))
    for command in commands.replace("20000", "32").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    assert "Your return is" in capsys.readouterr().out
    exec("\n".join(sources), {})
    assert sum(map(int, capsys.readouterr().out.split())) == 10
