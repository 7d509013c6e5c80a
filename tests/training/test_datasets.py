"""Training from logged episodes: validation, learning, resuming, and Minari."""

import copy
import signal
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionMaskEnv, ContextualBanditEnv
from helpers.hybrid_envs import HybridBanditEnv
from helpers.loops import SMALL_CONFIG, SMALL_CONFIG_BY_POLICY
from helpers.probe_envs import BanditEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, make_tiny_config, to_cli_args, train_tiny

import latentzero
from latentzero.cli import main
from latentzero.core.errors import RunError, SettingError
from latentzero.core.pytree import tree_leaves
from latentzero.data.episodes import parse_episode
from latentzero.envs.factory import EnvFactory

OFFLINE_CONFIG = {"offline.cloning_iterations": 2, "offline.iterations": 3}
NESTED_SPACE = spaces.Dict(
    pair=spaces.Tuple([spaces.Discrete(3, start=4), spaces.Box(-1, 1, (2,))]),
    image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    note=spaces.Text(3),
)
NESTED_CONTEXTS = [
    {
        "pair": (4 + i, np.float32([i, -0.5])),
        "image": np.random.default_rng(i).integers(256, size=(32, 32, 3), dtype=np.uint8),
        "note": "a",
    }
    for i in range(2)
]
ENVS = {
    "vector": "Walk-v0",
    "box-actions": "Pendulum-v1",
    "nested": partial(ContextualBanditEnv, NESTED_SPACE, NESTED_CONTEXTS),
    "hybrid-masked": partial(HybridBanditEnv, use_masks=True),
} | {f"mask-in-{source}": partial(ActionMaskEnv, source) for source in ("info", "observation", "method")}


def collect_random_episodes(env, steps=60, seed=0):
    specs, rng = EnvFactory(env, {}).specs, np.random.default_rng(seed)

    def act(observation, mask=None):
        mask = observation["action_mask"] if specs.mask_source == "observation" else mask
        action = specs.actions.make_placeholder_action(
            None if mask is None else specs.actions.parse_action_mask(mask)
        )
        sizes = specs.actions.discrete_sizes
        action[len(sizes) :] = rng.normal(size=len(action) - len(sizes))
        if mask is None:
            action[: len(sizes)] = [rng.integers(size) for size in sizes]
        return specs.actions.to_env_action(action)

    return latentzero.collect_episodes(act, env, steps=steps, seed=seed)


@pytest.fixture
def episodes():
    return collect_random_episodes("Walk-v0")


@pytest.fixture
def minari(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return pytest.importorskip("minari")


def train_on(dataset, output_directory, policy="unizero_ppo", env="Walk-v0", **overrides):
    return train_tiny(env, output_directory, policy, dataset=dataset, **OFFLINE_CONFIG | overrides)


def test_collected_episodes_follow_the_seed_and_the_step_budget(episodes):
    assert sum(len(episode["rewards"]) for episode in episodes) == 60
    for episode in episodes:
        assert episode["observations"][:, 1].tolist() == list(range(len(episode["actions"]) + 1))
        np.testing.assert_allclose(episode["rewards"], episode["observations"][1:, 0], atol=1e-6)
        assert (episode["terminations"] | episode["truncations"]).nonzero()[0] == [
            len(episode["actions"]) - 1
        ]
    np.testing.assert_equal(collect_random_episodes("Walk-v0"), episodes)
    assert len(latentzero.collect_episodes(lambda _: 1, "Walk-v0", episodes=3)) == 3
    with pytest.raises(SettingError, match="policy: action contains 9"):
        latentzero.collect_episodes(lambda _: 9, "Walk-v0", episodes=1)


@pytest.mark.parametrize("name", ENVS)
def test_every_kind_of_space_trains_offline_and_its_agent_collects(name, policy, tmp_path):
    run = train_on(collect_random_episodes(ENVS[name]), tmp_path, policy, ENVS[name], max_env_step=0)
    assert [record["env_step"] for record in run.evaluations] == [0]
    assert [record["offline_iteration"] for record in run.metrics] == [1, 2, 3, 4, 5]
    assert len(latentzero.collect_episodes(latentzero.load(run), ENVS[name], steps=5)) >= 1


def test_nested_fields_may_be_lists_of_steps():
    specs, (episode,) = EnvFactory(ENVS["nested"], {}).specs, collect_random_episodes(ENVS["nested"], 1)
    context = NESTED_CONTEXTS[episode["observations"]["pair"][0][0] - 4]
    actual = parse_episode(specs, episode | {"observations": [context, context]})
    torch.testing.assert_close(actual, parse_episode(specs, episode))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("observations", np.zeros((3, 2)), r"expected shape \(4, 2\), got \(3, 2\)"),
        ("observations", np.zeros((4, 5)), r"expected shape \(4, 2\), got \(4, 5\)"),
        ("observations", [[0, 0], [0], [0, 0], [0, 0]], r"expected shape \(4, 2\)"),
        ("observations", np.full((4, 2), np.nan), "NaN"),
        ("actions", [0, 1], r"expected shape \(3,\), got \(2,\)"),
        ("actions", [0, 1, 3], "contains 3, expected .* from 0 to 2"),
        ("actions", [0, 0.5, 1], "contains 0.5"),
        ("rewards", np.zeros((3, 2)), r"expected shape \(n,\)"),
        ("rewards", [], r"expected shape \(n,\)"),
        ("rewards", [0, np.inf, 0], "got inf at index 1"),
        ("terminations", [True], r"expected shape \(3,\)"),
        ("terminations", [False, True, False], "only at the last index, 2, got it at 1"),
        ("truncations", ["no", "no", "yes"], "expected bools"),
        ("truncations", None, "the field is missing"),
    ],
)
def test_malformed_episode_is_refused_before_anything_is_written(field, value, message, tmp_path):
    valid = {"observations": np.zeros((4, 2)), "actions": [0, 1, 2], "rewards": [1, 2, 3]}
    valid |= {"terminations": [0, 0, 1], "truncations": [False] * 3}
    malformed = {name: item for name, item in (valid | {field: value}).items() if item is not None}
    with pytest.raises(SettingError, match=f"^dataset: episode 1: {field}: .*{message}"):
        train_on([valid, malformed], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_masks_are_required_and_must_allow_the_logged_actions(tmp_path):
    (episode,) = collect_random_episodes("Masked-v0", steps=4)
    with pytest.raises(SettingError, match=r'episode 0: infos\["action_mask"\]: expected shape \(5, 5\)'):
        train_on([episode | {"infos": {}}], tmp_path, env="Masked-v0")
    episode["infos"]["action_mask"][1] ^= True
    with pytest.raises(SettingError, match=r"episode 0: actions: .* masked one at index 1"):
        train_on([episode], tmp_path, env="Masked-v0")


def test_invalid_settings_are_refused(episodes, tmp_path):
    for overrides, message in [
        ({"dataset": []}, "at least one episode"),
        ({"dataset": episodes[0]}, "expected a list of episodes"),
        ({"max_env_step": 0}, "max_env_step: expected at least 1 without a dataset"),
        ({"offline.iterations": 3}, "does not apply without a dataset"),
        ({"dataset": episodes, "replay.capacity": 50}, "replay.capacity: expected at least"),
    ]:
        with pytest.raises(SettingError, match=message):
            train_tiny("Walk-v0", tmp_path / "run", **overrides)


def test_default_replay_grows_to_hold_the_dataset(episodes, monkeypatch, tmp_path):
    monkeypatch.setattr("latentzero.config.presets.MAX_DEFAULT_REPLAY_BYTES", 1400)
    run = train_on(iter(episodes), tmp_path, max_env_step=0, **{"replay.capacity": None})
    assert run.config.replay.capacity > 60 + len(episodes)
    assert train_on(episodes, tmp_path, **{"replay.capacity": None}).evaluations[-1]["env_step"] == 48


def train_small(env, dataset, output_directory, policy, **overrides):
    config = SMALL_CONFIG | SMALL_CONFIG_BY_POLICY[policy] | {"warmup_steps": 0, "n_evaluator_episode": 2}
    config |= {"offline.cloning_iterations": 15, "offline.iterations": 20, "max_env_step": 0} | overrides
    return latentzero.train(env, policy=policy, dataset=dataset, out=output_directory, quiet=True, **config)


def test_offline_agent_improves_on_the_logs_and_cloning_imitates_them(policy, tmp_path):
    env, rng = partial(BanditEnv, spaces.Discrete(3), lambda action: action), np.random.default_rng(0)
    logs = latentzero.collect_episodes(lambda _: rng.choice(3, p=[0.1, 0.7, 0.2]), env, steps=300)
    assert train_small(env, logs, tmp_path / "offline", policy).evaluations[-1]["returns"] == [2, 2]
    agent = latentzero.load(train_small(env, logs, tmp_path / "cloning", policy, **{"offline.iterations": 0}))
    probabilities = agent.get_action_probabilities(agent.predict(0)[1])
    frequencies = np.bincount([episode["actions"][0] for episode in logs]) / len(logs)
    np.testing.assert_allclose(probabilities, frequencies, atol=0.1)


def test_offline_agent_stays_where_the_logs_have_data(policy, tmp_path):
    """The logged rewards rise with the action, and the true reward falls to -10 well beyond the logs."""
    env = partial(
        BanditEnv, spaces.Box(-1, 1, (1,)), lambda action: 1 + action[0] if action[0] < 0.5 else -10
    )
    rng = np.random.default_rng(0)
    logs = latentzero.collect_episodes(lambda _: np.float32([rng.uniform(-0.6, 0)]), env, steps=300)
    run = train_small(env, logs, tmp_path, policy, **{"offline.iterations": 30})
    assert run.evaluations[-1]["returns"][0] > 0.75


@pytest.mark.parametrize("stop_index", [1, 3, 4, 6], ids=["cloning", "improving", "last-offline", "online"])
@pytest.mark.parametrize("interruption", ["signal", "crash"])
def test_interrupted_run_equals_an_uninterrupted_one(interruption, stop_index, episodes, policy, tmp_path):
    train = partial(
        train_on, episodes, policy=policy, checkpoint_every=32, **{"replay.priority_exponent": 0.5}
    )
    expected, events = train(tmp_path / "expected"), []

    def interrupt(event):
        events.append(event)
        if len(events) > stop_index:
            signal.raise_signal(signal.SIGINT) if interruption == "signal" else 1 / 0

    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        train(tmp_path / "actual", callback=interrupt)
    actual = train(tmp_path / "actual")
    assert have_equal_weights(actual, expected)
    assert drop_timing_metrics(actual.metrics) == drop_timing_metrics(expected.metrics)
    assert drop_timing_metrics(actual.evaluations) == drop_timing_metrics(expected.evaluations)
    assert [record["env_step"] for record in actual.evaluations] == [0, 48]


def test_run_that_a_callback_or_its_budget_ended_continues_identically(episodes, tmp_path):
    expected = train_on(episodes, tmp_path / "expected")
    assert len(train_on(episodes, tmp_path / "actual", max_env_step=0, callback=lambda _: True).metrics) == 1
    assert len(train_on(episodes, tmp_path / "actual", max_env_step=0).metrics) == 5
    actual = train_on(episodes, tmp_path / "actual")
    assert have_equal_weights(actual, expected)
    assert drop_timing_metrics(actual.evaluations) == drop_timing_metrics(expected.evaluations)


@pytest.mark.parametrize(("max_env_step", "has_penalty"), [(0, True), (16, False)])
def test_penalty_outside_the_logs_ends_online(max_env_step, has_penalty, episodes, tmp_path):
    model = latentzero.load(train_on(episodes, tmp_path, max_env_step=max_env_step)).model
    distant_latent, action = (
        torch.full((1, model.encoder.latent_dim), 9.0),
        torch.zeros(1, 1, dtype=torch.long),
    )
    assert bool(model.add_disagreement_reward(torch.zeros(1), distant_latent, action)) == has_penalty


def test_changed_dataset_is_refused(episodes, tmp_path):
    train_on(episodes, tmp_path, max_env_step=0)
    changed = copy.deepcopy(episodes)
    changed[-1]["rewards"][-1] += 1
    with pytest.raises(RunError, match=r"another dataset: expected 60 steps in .* got 60 steps"):
        train_on(changed, tmp_path, max_env_step=0)
    with pytest.raises(RunError, match="other settings: dataset was"):
        train_tiny("Walk-v0", tmp_path)
    with pytest.raises(SettingError, match="pass them again"):
        latentzero.train(config=tmp_path / "config.toml", out=tmp_path)
    train_on(changed, tmp_path, max_env_step=0, overwrite=True)


@pytest.mark.parametrize("name", ENVS)
def test_exported_replay_holds_the_logged_episodes_and_the_collected_ones(name, minari, tmp_path):
    env, logs = ENVS[name], collect_random_episodes(ENVS[name], steps=12)
    specs = EnvFactory(env, {}).specs
    latentzero.export_dataset(logs, "test/logs-v0", env)
    run = train_on(minari.load_dataset("test/logs-v0"), tmp_path / "run", env=env, max_env_step=16)
    latentzero.export_dataset(run, "test/replay-v0", env)
    exported = [
        tree_leaves(parse_episode(specs, episode)) for episode in minari.load_dataset("test/replay-v0")
    ]
    assert minari.load_dataset("test/replay-v0").total_steps == 12 + 16
    for episode in logs:
        expected = tree_leaves(parse_episode(specs, episode))
        assert any(
            len(actual[0]) == len(expected[0])
            and all(map(partial(torch.allclose, atol=1e-5), actual, expected, strict=True))
            for actual in exported
        )


def test_export_of_a_wrapped_replay_has_only_stored_transitions(minari, tmp_path):
    run = train_tiny("Walk-v0", tmp_path / "run", max_env_step=160, **{"replay.capacity": 50})
    latentzero.export_dataset(run, "replay-v0")
    dataset = minari.load_dataset("replay-v0")
    assert 30 < dataset.total_steps < 50
    for episode in dataset:
        assert (np.diff(episode.observations[:, 1]) == 1).all()


def test_command_line_exports_and_trains_on_a_minari_dataset(minari, capsys, tmp_path):
    run = train_tiny("Walk-v0", tmp_path / "source")
    assert main(["export-dataset", str(run.path), "walk-v0"]) == 0
    directory = capsys.readouterr().out.strip()
    for index, dataset in enumerate(["walk-v0", directory]):
        config = make_tiny_config(
            dataset=dataset, out=tmp_path / str(index), max_env_step=0, **OFFLINE_CONFIG
        )
        assert main(["train", "Walk-v0", *to_cli_args(config)]) == 0
        assert "Dataset: 48 steps" in capsys.readouterr().err
    assert have_equal_weights(tmp_path / "0", tmp_path / "1")
    with pytest.raises(SettingError, match="expected a new id"):
        latentzero.export_dataset(run, "walk-v0")
    with pytest.raises(SettingError, match="local Minari dataset, got 'absent-v0'"):
        train_on("absent-v0", tmp_path / "absent")


def test_sweep_takes_episodes_as_one_value_and_refuses_changed_ones(episodes, tmp_path):
    config = make_tiny_config(max_env_step=0, seed=[0], out=tmp_path, quiet=True, **OFFLINE_CONFIG)
    (run,) = latentzero.sweep("helpers.envs:Walk-v0", dataset=episodes, **config)
    assert [record["env_step"] for record in run.evaluations] == [0]
    with pytest.raises(latentzero.LatentZeroError, match="another dataset"):
        latentzero.sweep("helpers.envs:Walk-v0", dataset=episodes[1:], **config)


def test_report_compares_offline_and_online_runs(episodes, tmp_path):
    pytest.importorskip("matplotlib")
    offline = [train_on(episodes, tmp_path / f"offline{seed}", max_env_step=0, seed=seed) for seed in (0, 1)]
    latentzero.report(*offline, out=tmp_path / "offline.html", threshold=-100)
    train_on(episodes, tmp_path / "online")
    latentzero.report(tmp_path, out=tmp_path / "all.html", threshold=-100)
    assert all("offline1" in (tmp_path / name).read_text() for name in ("offline.html", "all.html"))
