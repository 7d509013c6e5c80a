"""Parsing of config files, keywords and flags, and the errors for invalid input."""

import tomllib

import numpy as np
import pytest
from helpers.runs import make_tiny_config, to_cli_args

import latentzero
from latentzero.cli import main
from latentzero.config import parsing
from latentzero.core.errors import SettingError

CONFIG_TOML = (
    'env = "Walk-v0"  # ünï\npolicy = "unizero_ppo"\nmax_env_step = 100000\n\n[ppo]\nclip_ratio = 0.1\n'
)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG_TOML,
        CONFIG_TOML.replace("\n", "\r\n"),
        CONFIG_TOML.replace("\n", "\r"),
        CONFIG_TOML.replace("100000", "1e5"),
        CONFIG_TOML.replace("100000", "100_000"),
        CONFIG_TOML.replace("100000", '"1e5"'),
        CONFIG_TOML.replace("max_env_step", "max-env-step").replace("[ppo]\nclip_ratio", "ppo.clip-ratio"),
    ],
)
def test_read_config_accepts_bom_and_line_endings(text, tmp_path):
    (path := tmp_path / "my settings.toml").write_bytes(text.encode())
    config = parsing.validate_config(parsing.read_config_file(path))
    assert (config.env, config.max_env_step, config.ppo.clip_ratio) == ("Walk-v0", 100_000, 0.1)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (CONFIG_TOML.replace("100000", "100,000").encode(), "line 3"),
        (CONFIG_TOML.replace('"unizero_ppo"', "“unizero_ppo”").encode(), "line 2"),
        (CONFIG_TOML.replace("= 100000", "=\xa0100000").encode(), r"line 3.*found '\\xa0'"),
        (f"{CONFIG_TOML}seed =".encode(), "found the end of the file"),
        (CONFIG_TOML.replace("100000", "1.5").encode(), "^max_env_step: "),
        (CONFIG_TOML.replace("100000", "true").encode(), "^max_env_step: "),
        (CONFIG_TOML.replace("0.1", "nan").encode(), "^ppo.clip_ratio: "),
        (f"{CONFIG_TOML}clip-ratio = 0.3".encode(), "^ppo.clip_ratio: specified twice"),
        (f"{CONFIG_TOML}seed = 3".encode(), "^ppo.seed: unknown setting. Did you mean seed"),
        (CONFIG_TOML.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_config_file_error_names_line_or_key(content, expected_message, tmp_path):
    (path := tmp_path / "settings.toml").write_bytes(content)
    with pytest.raises(SettingError, match=expected_message):
        parsing.validate_config(parsing.read_config_file(path))


def test_validate_config_accepts_numpy_scalars_and_nested_sections():
    config = parsing.validate_config(
        make_tiny_config(env="x", seed=np.int64(3), ppo={"clip_ratio": np.float32(0.5)})
    )
    assert (config.seed, config.ppo.clip_ratio) == (3, 0.5)


@pytest.mark.parametrize(
    "overrides",
    [
        {"env_kwargs": "{login: hunter22}"},
        {"env_kwargs": '["hunter22"]'},
        {"env_kwargs": {"login": b"hunter22"}},
        {"env_kwargs": {"login": "hunter22"}, "env-kwargs": {}},
    ],
)
def test_errors_omit_the_values_of_env_kwargs(overrides):
    with pytest.raises(SettingError, match=r"^env_kwargs: ") as error:
        parsing.validate_config(make_tiny_config(env="x") | overrides)
    assert "hunter22" not in str(error.value)


@pytest.mark.parametrize("size", [3, None])
def test_to_toml_omits_credentials(size):
    env_kwargs = {"password": "hunter22", "size": size}
    text = parsing.to_toml(parsing.validate_config(make_tiny_config(env="x", env_kwargs=env_kwargs)))
    assert parsing.parse_config(tomllib.loads(text)).env_kwargs == {"password": "<redacted>", "size": size}


def test_flags_override_config_file_and_file_overrides_defaults(tmp_path):
    (path := tmp_path / "settings.toml").write_text(CONFIG_TOML, encoding="utf-8")
    assert (
        main(
            ["train", *to_cli_args(make_tiny_config(config=path, out=tmp_path / "run", max_env_step="1.6e1"))]
        )
        == 0
    )
    config = latentzero.Run(tmp_path / "run").config
    assert (config.max_env_step, config.ppo.clip_ratio) == (16, 0.1)


TRAIN_PPO = "train Walk-v0 --policy unizero_ppo"


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train Nothing-v0 --policy unizero", "use module:Nothing-v0"),
        ("train CartPole-v9 --policy unizero", "v9"),
        ("train Cart$Pole --policy unizero", "Cart$Pole"),
        ("train absent:Mine-v0 --policy unizero", "absent"),
        ("train ./mine.py:Mine-v0 --policy unizero", "expected a module name"),
        ("train Walk-v0", "policy: a value is required"),
        ("train --policy unizero", "env: a value is required"),
        ("train Walk-v0 --policy unizero --ppo.epochs 2", "ppo.epochs: does not apply"),
        (f"{TRAIN_PPO} --search.simulations 2", "search.simulations: does not apply"),
        (f"{TRAIN_PPO} --replay.importance-exponent 1", "replay.importance_exponent: does not apply"),
        (
            f"{TRAIN_PPO} --imagination.rounds 0 --imagination.horizon 3",
            "imagination.horizon: does not apply",
        ),
        (f"{TRAIN_PPO} --imagination.pathwise-weight 0.5", "expected 0 unless every action is continuous"),
        (f"{TRAIN_PPO} --imagination.pathwise-lambda 0.5", "pathwise_lambda: does not apply"),
        (f"{TRAIN_PPO} --imagination.pathwise-lambda 0", "pathwise_lambda: must be greater than 0"),
        (f"{TRAIN_PPO} --landmarks.count 2 --model.noise-scale 0", "noise_scale: does not apply"),
        (f"{TRAIN_PPO} --model.channels 4", "model.channels: does not apply"),
        (f"{TRAIN_PPO} --model.width 4096 --model.layers 48 --model.batch-size 65536", "model: training at"),
        (f"{TRAIN_PPO} --ppo.clip-ration 0.1", "Did you mean ppo.clip_ratio"),
        (f"{TRAIN_PPO} --ppo.gamma 1.5", "ppo.gamma: "),
        (f"{TRAIN_PPO} --n-envs 1e9", "n_envs: "),
        (f"{TRAIN_PPO} --max-env-step 1e999999999", "max_env_step: "),
        (f"{TRAIN_PPO} --workers 9 --n-envs 2", "workers: "),
        (f"{TRAIN_PPO} --replay.capacity 5", "replay.capacity: "),
        (f"{TRAIN_PPO} --n-envs 4096 --rollout-steps 65536 --model.hidden 8192", "rollout_steps: "),
        (f"{TRAIN_PPO} --imagination.starts 65536 --imagination.siblings 256", "imagination: a batch of"),
        (f"{TRAIN_PPO} --device cuda:099999999999", "device: "),
        (f"{TRAIN_PPO} --device cpu --cuda-graphs true", "cuda_graphs: expected a CUDA device"),
        (f"{TRAIN_PPO} --env-kwargs bonus=1", "env_kwargs: "),
        (f'{TRAIN_PPO} --env-kwargs {{"bonsu":1}}', "bonsu"),
        (f"{TRAIN_PPO} --config absent.toml", "absent.toml"),
        ("eval absent", "no agent at absent"),
    ],
)
def test_invalid_command_prints_one_error_and_writes_no_files(
    command, expected_message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) in (1, 2)
    stdout, stderr = capsys.readouterr()
    assert not stdout and stderr.count("\n") == 1 and expected_message in stderr
    assert not list(tmp_path.iterdir())
