"""Executes the code blocks of the custom env tutorial."""

import re
import shlex
import sys
from pathlib import Path

from latentzero.cli import main

PAGE_PATH = Path(__file__).parents[2] / "docs" / "own-environment.md"


def test_tutorial_trains_evaluates_and_deploys_agent(tmp_path, monkeypatch, capsys):
    code_blocks = re.findall(r"```\w+\n(.*?)```", PAGE_PATH.read_text(encoding="utf-8"), re.DOTALL)
    env_source, train_command, eval_command, deploy_source = code_blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("corridor.py").write_text(env_source)
    for command in (train_command, eval_command):
        assert main(shlex.split(command.replace("\\\n", ""))[1:]) == 0
    assert "mean return 1 over 50 episodes" in capsys.readouterr().out
    exec(deploy_source, {})
    assert capsys.readouterr().out == "charging\n"
