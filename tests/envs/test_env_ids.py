"""Resolution of env ids that are registered by user modules, entry points or third-party packages."""

import sys
from importlib.metadata import EntryPoint

import gymnasium as gym
import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import make_tiny_config, to_cli_args, train_tiny

import latentzero
from latentzero.cli import main
from latentzero.core.errors import EnvError, MissingExtraError, SettingError
from latentzero.envs import registry
from latentzero.envs.factory import EnvFactory

USER_MODULE_SOURCE = """
import gymnasium
from helpers.envs import RandomWalkEnv

class UserEnv(RandomWalkEnv):
    def reset(self, **kwargs):
        import sibling_module
        return super().reset(**kwargs)

gymnasium.register("User-v0", UserEnv)
"""


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])


def test_module_in_working_directory_trains_with_env_kwargs(tmp_path):
    (tmp_path / "user_env.py").write_text(USER_MODULE_SOURCE)
    (tmp_path / "sibling_module.py").touch()
    config_args = to_cli_args(make_tiny_config())
    assert main(["train", "user_env:User-v0", "--env-kwargs", '{"bonus": 1000}', *config_args]) == 0
    run = latentzero.Run(tmp_path / "runs" / "user_env_User-v0-unizero_ppo-seed0")
    assert min(run.evaluations[-1]["returns"]) > 1000
    assert latentzero.evaluate(run).returns == run.evaluations[-1]["returns"]


def test_env_kwargs_may_share_names_with_call_env_parameters(tmp_path):
    def make_env(error_context, function):
        return RandomWalkEnv(bonus=error_context)

    env_kwargs = {"error_context": 1000, "function": None}
    for max_env_step in (16, 32):  # TOML has no null, but None must round-trip through config.toml.
        run = train_tiny(make_env, tmp_path, env_kwargs=env_kwargs, max_env_step=max_env_step)
    assert run.config.env_kwargs == env_kwargs
    assert min(run.evaluations[-1]["returns"]) > 1000


def test_exception_in_user_module_is_chained(tmp_path):
    (tmp_path / "buggy_env.py").write_text("1 + ''")
    with pytest.raises(EnvError, match="TypeError") as exc_info:
        latentzero.make_env("buggy_env:Any-v0")
    assert isinstance(exc_info.value.__cause__, TypeError)


def test_namespace_is_registered_through_entry_point(tmp_path, monkeypatch):
    (tmp_path / "env_plugin.py").write_text(
        "import gymnasium\n"
        "def register_envs(): gymnasium.register('Plugin/W-v0', 'helpers.envs:RandomWalkEnv')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    plugins = {"Plugin": [EntryPoint("Plugin", "env_plugin:register_envs", "gymnasium.envs")]}
    monkeypatch.setattr(registry, "entry_points", lambda group, name: plugins.get(name, []))
    assert isinstance(latentzero.make_env("Plugin/W-v0").unwrapped, RandomWalkEnv)


@pytest.mark.parametrize("env_id", ["ALE/Absent-v5", "AbsentNoFrameskip-v4", "ale_py:ALE/Absent-v5"])
def test_missing_atari_extra_reports_install_command(env_id, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[atari\]"):
        latentzero.make_env(env_id)


def test_missing_box2d_extra_reports_install_command(monkeypatch):
    def make_lander():
        raise gym.error.DependencyNotInstalled("Box2D is not installed")

    monkeypatch.setitem(gym.registry, "Lander-v0", gym.envs.registration.EnvSpec("Lander-v0", make_lander))
    with pytest.raises(MissingExtraError, match=r"SWIG.*pip install .*\[box2d\]"):
        latentzero.make_env("Lander-v0")


@pytest.mark.parametrize(
    ("package", "env_id", "kinds", "ignored_keys"),
    [
        ("minatar", "MinAtar/Breakout-v1", ["image"], ()),
        ("minigrid", "minigrid:MiniGrid-DoorKey-5x5-v0", ["categorical", "image"], ("mission",)),
        ("popgym", "popgym:popgym-AutoencodeEasy-v0", ["categorical", "categorical"], ()),
    ],
)
def test_third_party_envs_train_without_wrappers(package, env_id, kinds, ignored_keys, policy, tmp_path):
    pytest.importorskip(package)
    specs = latentzero.load(train_tiny(env_id, tmp_path, policy, max_env_step=16)).specs
    assert ([spec.kind for spec in specs.observations], specs.ignored_keys) == (kinds, ignored_keys)


@pytest.mark.parametrize(
    ("env", "expected_limit"),
    [
        (RandomWalkEnv, None),
        ("CartPole-v1", 500),
        (lambda: gym.Wrapper(gym.wrappers.TimeLimit(RandomWalkEnv(), 5)), 5),
        (lambda: gym.make_vec("CartPole-v1", 2), 500),
        (lambda: gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=9), 9),
    ],
)
def test_time_limit_is_the_one_that_the_env_declares(env, expected_limit):
    assert EnvFactory(env, {}).specs.time_limit == expected_limit


def write_module(path):
    """Write a module that leaves a marker file beside itself when it is imported."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("import pathlib; pathlib.Path(__file__).with_suffix('.imported').touch()")


@pytest.mark.parametrize(
    ("file_name", "module_name", "working_directory"),
    [
        ("run/sent_module.py", "sent_module", "run"),
        ("run/sent_package/__init__.py", "sent_package.absent", "run"),
        ("run/code/sent_module.py", "sent_module", "run/code"),
        ("run/code/sent_module.py", "run.code.sent_module", "."),
    ],
)
def test_stored_module_is_not_imported_from_agent_directory(
    file_name, module_name, working_directory, tmp_path, monkeypatch
):
    write_module(tmp_path / file_name)
    monkeypatch.chdir(tmp_path / working_directory)
    with pytest.raises(SettingError, match=f"name the env: --env {module_name}:Any-v0"):
        registry.import_stored_env_module(f"{module_name}:Any-v0", tmp_path / "run")
    assert not list(tmp_path.rglob("*.imported"))


def test_stored_module_cannot_import_its_dependencies_from_agent_directory(tmp_path, monkeypatch):
    write_module(tmp_path / "run/shadowed_module.py")
    write_module(tmp_path / "library/shadowed_module.py")
    (tmp_path / "library/trusted_module.py").write_text("import shadowed_module")
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.chdir(tmp_path / "run")
    registry.import_stored_env_module("trusted_module:CartPole-v1", tmp_path / "run")
    latentzero.make_env("trusted_module:CartPole-v1")
    assert [path.parent.name for path in tmp_path.rglob("*.imported")] == ["library"]
    assert str(tmp_path / "run") not in sys.path


def test_stored_module_is_imported_from_working_directory_above_the_run(tmp_path):
    write_module(tmp_path / "own_module.py")
    registry.import_stored_env_module("own_module:CartPole-v1", tmp_path / "runs/first")
    latentzero.make_env("own_module:CartPole-v1")
    assert (tmp_path / "own_module.imported").exists()
