"""The command line's help, version, output, and the flags that are not settings."""

import json
import os
import shlex
import subprocess
import sys

import gymnasium as gym
import pytest
from helpers.runs import make_tiny_config, to_cli_args

import latentzero
from latentzero.cli import main
from latentzero.cli.parser import SWEEP_EPILOG, TRAIN_EPILOG, parse_arguments, to_flag
from latentzero.config import parsing


class CountdownEnv(gym.Env):
    """Pays `reward` in each of 4 steps. `distance` falls from 3 to 0, and every episode is a success."""

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.distance = 4
        return self.distance, {}

    def step(self, action):
        self.distance -= 1
        is_done = self.distance == 0
        return self.distance, self.reward, is_done, False, {"distance": self.distance, "is_success": is_done}


gym.register("Countdown-v0", CountdownEnv)
gym.register("DoubleCountdown-v0", CountdownEnv, kwargs={"reward": 2.0})


def train_countdown(output_directory, *flags):
    config_args = to_cli_args(make_tiny_config(out=output_directory, max_env_step=16))
    return main(["train", "Countdown-v0", "--quiet", *config_args, *flags])


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli")
    assert train_countdown(path) == 0
    return str(path)


def run_with_cp1252_stdout(*arguments):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    return subprocess.check_output([sys.executable, *arguments], env=environment, encoding="cp1252")


def test_version_is_printed_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from latentzero.cli import main; main(['--version'])"
    assert run_with_cp1252_stdout("-c", code) == f"latentzero {latentzero.__version__}\n"


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_help_is_short_and_help_all_lists_every_setting(command):
    short_help = run_with_cp1252_stdout("-m", "latentzero", command, "--help")
    assert len(short_help.splitlines()) < 60 and "examples:" in short_help and "--help-all" in short_help
    full_help = run_with_cp1252_stdout("-m", "latentzero", command, "--help-all")
    flags = {to_flag(name) for name in parsing.FIELD_NAMES if name != "env"}
    assert flags <= set(full_help.replace(",", " ").split())
    assert full_help.isascii() and "\\" not in full_help


def test_examples_in_the_help_parse():
    examples = [line for line in f"{TRAIN_EPILOG}\n{SWEEP_EPILOG}".splitlines() if "latentzero " in line]
    handlers = [parse_arguments(shlex.split(example)[1:]).handler.__name__ for example in examples]
    assert handlers == ["run_train"] * 3 + ["run_sweep"] * 2


def test_path_outside_the_stdout_encoding_is_escaped(run_directory, tmp_path):
    output = run_with_cp1252_stdout("-m", "latentzero", "report", run_directory, "--out", tmp_path / "λ.html")
    assert "\\u03bb.html" in output and (tmp_path / "λ.html").exists()


def test_eval_prints_length_success_rate_and_info(run_directory, capsys):
    assert main(["eval", run_directory]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "mean return 4 over 2 episodes (std 0, min 4, max 4)",
        "mean length 4 steps (min 4, max 4)",
        "success rate 100%",
        "info['distance']: mean 1.5 per step, 0 at the last step",
        "info['is_success']: mean 0.25 per step, 1 at the last step",
    ]


def test_eval_passes_env_kwargs_and_prints_json(run_directory, capsys):
    assert main(["eval", run_directory, "--env-kwargs", '{"reward": 10}', "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["mean"], result["returns"], result["lengths"]) == (40, [40, 40], [4, 4])
    assert (result["success_rate"], result["info_mean"]["distance"]) == (1, 1.5)


@pytest.mark.parametrize(
    "arguments",
    [["--env-kwargs", "{login:hunter22}"], ["--env-kwargs", "{login:", "hunter22}"], ["--login=hunter22"]],
)
@pytest.mark.parametrize("command", ["eval", "train"])
def test_malformed_arguments_are_reported_without_their_values(command, arguments, run_directory, capsys):
    target = [run_directory] if command == "eval" else ["Countdown-v0", "--policy", "unizero"]
    assert main([command, *target, *arguments]) == 2
    stderr = capsys.readouterr().err
    assert "hunter22" not in stderr and ("kwargs" in stderr or "--login" in stderr)


def test_eval_env_is_evaluated_instead_of_the_training_env(tmp_path):
    assert train_countdown(tmp_path, "--eval-env", "DoubleCountdown-v0") == 0
    run = latentzero.Run(tmp_path)
    assert (run.metrics[-1]["returns"][0], run.evaluations[-1]["returns"]) == (4, [8, 8])


def test_overwrite_replaces_a_run_with_other_settings(tmp_path):
    assert train_countdown(tmp_path) == 0
    assert train_countdown(tmp_path, "--seed", "1") != 0
    assert latentzero.Run(tmp_path).config.seed == 0
    assert train_countdown(tmp_path, "--seed", "1", "--overwrite") == 0
    assert latentzero.Run(tmp_path).config.seed == 1


def test_export_batch_adds_a_dynamic_dimension(run_directory, tmp_path):
    import onnx

    assert main(["export", run_directory, "--batch", "--out", str(tmp_path / "agent.onnx")]) == 0
    graph = onnx.load(tmp_path / "agent.onnx").graph
    assert all(value.type.tensor_type.shape.dim[0].dim_param for value in [*graph.input, *graph.output])


def test_every_public_name_resolves():
    assert [getattr(latentzero, name).__name__ for name in latentzero.__all__] == latentzero.__all__
