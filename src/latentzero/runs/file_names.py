"""The names in a run directory. This module imports nothing, so a report does not import PyTorch."""

CONFIG_FILE = "config.toml"
RUN_INFO_FILE = "run.json"
EVAL_LOG_FILE = "eval.jsonl"
METRICS_LOG_FILE = "metrics.jsonl"
AGENT_FILE = "agent.safetensors"
BEST_AGENT_FILE = "best.safetensors"
ENV_SAMPLE_FILE = "env_sample.safetensors"
FORECAST_FILE = "forecast.json"
LOCK_FILE = ".lock"
CHECKPOINT_DIRECTORY = "checkpoints"
TENSORBOARD_DIRECTORY = "tensorboard"
OPPONENT_DIRECTORY = "opponents"  # In a two-player game, it holds earlier agents.
RANKS_DIRECTORY = "ranks"  # Under torchrun, it holds a run directory for each rank above 0.
TRACKING_ID_FILE = "tracking_id"  # identifies the run in W&B and MLflow
