"""Checkpoints under file corruption, full disks and signals."""

import contextlib
import errno
import os
import re
import shutil
import signal
import sys

import pytest
import safetensors.torch
import torch
from helpers.envs import RandomWalkEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny

import latentzero
from latentzero.core.errors import RunError
from latentzero.runs.serialization import load_tensors, save_tensors
from latentzero.runs.signals import defer_signals

FREQUENT_SAVE_CONFIG = {"checkpoint_every": 16, "eval_every": 16}


def list_checkpoint_files(run, kind):
    return sorted((run.path / "checkpoints").glob(f"{kind}-*"))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "state bit flip": lambda run: flip_bit(list_checkpoint_files(run, "state")[-1]),
    "truncated state": lambda run: os.truncate(list_checkpoint_files(run, "state")[-1], 1000),
    "empty state": lambda run: os.truncate(list_checkpoint_files(run, "state")[-1], 0),
    "replay bit flip": lambda run: flip_bit(list_checkpoint_files(run, "replay")[-1]),
    "missing replay": lambda run: list_checkpoint_files(run, "replay")[-1].unlink(),
}


def test_corrupt_newest_checkpoint_falls_back_with_a_warning(policy, tmp_path, capsys):
    overrides = FREQUENT_SAVE_CONFIG | {"replay.capacity": 48}
    uninterrupted_run = train_tiny(RandomWalkEnv, tmp_path / "uninterrupted", policy, **overrides)
    for name, corrupt in CORRUPTIONS.items():
        corrupt(run := latentzero.Run(shutil.copytree(uninterrupted_run, tmp_path / name)))
        train_tiny(RandomWalkEnv, run, policy, **overrides)
        stderr = capsys.readouterr().err
        assert re.search("is corrupt.*Falling back to the checkpoint of step 32", stderr), name
        assert have_equal_weights(uninterrupted_run, run)
        assert drop_timing_metrics(uninterrupted_run.evaluations) == drop_timing_metrics(run.evaluations)


@pytest.mark.parametrize(
    ("overrides", "corrupt"),
    [
        ({}, CORRUPTIONS["state bit flip"]),  # The other checkpoint is at step 0.
        # Both checkpoints list the first segment.
        (FREQUENT_SAVE_CONFIG, lambda run: flip_bit(list_checkpoint_files(run, "replay")[0])),
        (FREQUENT_SAVE_CONFIG, lambda run: shutil.rmtree(run.path / "checkpoints")),
    ],
)
def test_corruption_never_restarts_the_run(overrides, corrupt, tmp_path):
    corrupt(run := train_tiny(RandomWalkEnv, tmp_path, **overrides))
    expected = {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix}
    with pytest.raises(RunError, match="no checkpoint"):
        train_tiny(RandomWalkEnv, run, **overrides)
    assert {path: path.read_bytes() for path in expected} == expected


def test_full_disk_at_any_write_names_the_path_and_leaves_the_run_resumable(policy, tmp_path, monkeypatch):
    overrides = FREQUENT_SAVE_CONFIG | {"max_env_step": 32}
    uninterrupted_run = train_tiny(RandomWalkEnv, tmp_path / "uninterrupted", policy, **overrides)
    partial_run = train_tiny(RandomWalkEnv, tmp_path / "partial", policy, **overrides | {"max_env_step": 16})
    for prefix in ("config.toml", "run.json", "metrics.jsonl", "agent.safetensors", "replay-", "state-"):
        run = latentzero.Run(shutil.copytree(partial_run, tmp_path / prefix))

        def fail_fsync(descriptor, prefix=prefix, run=run):
            if any(os.path.samestat(os.fstat(descriptor), p.stat()) for p in run.path.rglob(f"{prefix}*")):
                raise OSError(errno.ENOSPC, "No space left on device")

        with (
            monkeypatch.context() as patch,
            pytest.raises(RunError, match=f"write .*{prefix}.*: No space left"),
        ):
            patch.setattr(os, "fsync", fail_fsync)
            train_tiny(RandomWalkEnv, run, policy, **overrides)
        assert not list(run.path.rglob("*.partial"))
        assert have_equal_weights(uninterrupted_run, train_tiny(RandomWalkEnv, run, policy, **overrides))


def test_save_writes_only_new_steps_and_bounds_the_directory_size(tmp_path):
    segment_sizes = []

    def record_segment_sizes(_):
        segment_sizes.append([path.stat().st_size for path in tmp_path.glob("checkpoints/replay-*")])

    overrides = {"checkpoint_every": 16, "replay.capacity": 100, "max_env_step": 320}
    run = train_tiny(RandomWalkEnv, tmp_path, callback=record_segment_sizes, **overrides)
    assert max(segment_sizes[-1]) < 1.3 * max(segment_sizes[1])
    assert max(map(len, segment_sizes)) <= 100 // 16 + 2
    assert len(list_checkpoint_files(run, "state")) == 2


def test_checkpoint_stores_optimizer_state_and_replay_arrays_by_name(tmp_path):
    run = train_tiny("Masked-v0", tmp_path, max_env_step=16)
    tensors = load_tensors(list_checkpoint_files(run, "state")[-1], "checkpoint").tensors
    for name, parameter in latentzero.load(run).model.named_parameters():
        assert tensors[f"model_optimizer.{name}.exp_avg"].shape == parameter.shape
    fields = {"observation.0", "action_mask", "action", "log_prob", "reward", "terminated", "episode_step"}
    assert load_tensors(list_checkpoint_files(run, "replay")[-1], "replay").tensors.keys() == fields


@pytest.mark.parametrize(
    ("prefix", "kind", "key"),
    [("state", "checkpoint", "replay.write_counts"), ("replay", "replay", "reward")],
)
def test_missing_tensor_is_reported_with_its_file(prefix, kind, key, tmp_path):
    path = list_checkpoint_files(train_tiny(RandomWalkEnv, tmp_path, max_env_step=16), prefix)[-1]
    file = load_tensors(path, kind)
    del file.tensors[key]
    save_tensors(path, kind, file.tensors, file.metadata)
    with pytest.raises(RunError, match=f"{path.name}.*{key.removeprefix('replay.')}"):
        train_tiny(RandomWalkEnv, tmp_path)


def test_user_backup_in_the_checkpoint_directory_is_preserved(tmp_path):
    state_path = list_checkpoint_files(train_tiny(RandomWalkEnv, tmp_path, max_env_step=16), "state")[-1]
    backup_path = shutil.copy(state_path, state_path.with_stem(f"{state_path.stem} copy"))
    assert train_tiny(RandomWalkEnv, tmp_path, **FREQUENT_SAVE_CONFIG).evaluations[-1]["env_step"] == 48
    assert backup_path.exists()


@pytest.mark.parametrize("phase", ["collection", "evaluation"])
@pytest.mark.parametrize(
    ("signal_number", "exception_type"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_signal_saves_a_checkpoint_and_stops(signal_number, exception_type, phase, policy, tmp_path):
    pending_signals = []

    class SignalingEnv(RandomWalkEnv):
        def step(self, action):
            if pending_signals:
                signal.raise_signal(pending_signals.pop())
            return super().step(action)

    def schedule_signal(event):
        if (event.kind, event.env_step) == (("evaluation", 16) if phase == "collection" else ("cycle", 32)):
            pending_signals.append(signal_number)

    handler, run = signal.getsignal(signal_number), latentzero.Run(tmp_path / "resumed")
    with pytest.raises(exception_type) as exception_info:
        train_tiny(SignalingEnv, run, policy, eval_every=16, callback=schedule_signal)
    assert exception_info.value.args == (() if signal_number == signal.SIGINT else (128 + signal_number,))
    assert signal.getsignal(signal_number) is handler
    assert list_checkpoint_files(run, "state")[-1].stem.endswith("032")
    assert len(run.evaluations) == 1  # The second was interrupted, and the resumed run repeats it.
    uninterrupted_run = train_tiny(SignalingEnv, tmp_path / "uninterrupted", policy, eval_every=16)
    train_tiny(SignalingEnv, run, policy, eval_every=16)
    assert have_equal_weights(uninterrupted_run, run)
    assert drop_timing_metrics(uninterrupted_run.evaluations) == drop_timing_metrics(run.evaluations)


def test_second_signal_exits_immediately(monkeypatch):
    exit_codes = []
    monkeypatch.setattr(os, "_exit", exit_codes.append)
    with defer_signals():
        signal.raise_signal(signal.SIGINT)
        assert exit_codes == []
        signal.raise_signal(signal.SIGTERM)
    assert exit_codes == [143]


def test_hangup_is_never_a_second_signal_and_stays_ignored_under_nohup(monkeypatch):
    monkeypatch.setattr(os, "_exit", pytest.fail)
    with defer_signals() as received_signals:
        for signal_number in (signal.SIGHUP, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(signal_number)
    assert len(received_signals) == 3
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with defer_signals() as received_signals:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous_handler)
    assert received_signals == []


def test_run_saves_after_its_terminal_has_closed(tmp_path, monkeypatch):
    terminal, stderr_descriptor = os.openpty()

    def hang_up(event):
        if event.kind == "cycle":
            os.close(terminal)
            signal.raise_signal(signal.SIGHUP)

    with (
        contextlib.suppress(OSError),
        open(stderr_descriptor, "w") as stderr,
    ):  # Closing it flushes, and fails.
        monkeypatch.setattr(sys, "stderr", stderr)
        with pytest.raises(SystemExit, match="129"):
            train_tiny(RandomWalkEnv, tmp_path, quiet=False, callback=hang_up)
        saved_path = list_checkpoint_files(latentzero.Run(tmp_path), "state")[-1]
    assert saved_path.stem.endswith("016")


def test_load_accepts_only_a_valid_agent_file_of_a_known_version(tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path / "run", max_env_step=16)
    with pytest.raises(FileNotFoundError, match="no agent at"):
        latentzero.load(tmp_path / "absent")
    torch.save({"weights": torch.ones(1)}, tmp_path / "pickled")
    future_header = {"format": "latentzero.agent", "format_version": "999"}
    safetensors.torch.save_file({}, tmp_path / "future", future_header)
    flip_bit(run.path / "agent.safetensors")
    for path, expected_message in [
        (tmp_path / "pickled", "not a latentzero agent"),
        (list_checkpoint_files(run, "state")[0], "not a latentzero agent"),
        (tmp_path / "future", "format version 999"),
        (run, "checksum"),
    ]:
        with pytest.raises(RunError, match=expected_message):
            latentzero.load(path)
