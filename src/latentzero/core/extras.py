"""Checks for optional dependencies."""

from importlib.util import find_spec

from latentzero.core.errors import MissingExtraError

MODULES_BY_EXTRA = {
    "minari": ["minari"],
    "mlflow": ["mlflow"],
    "onnx": ["onnx", "onnxscript"],
    "pettingzoo": ["pettingzoo"],
    "ray": ["ray"],
    "report": ["jinja2", "matplotlib"],
    "tensorboard": ["tensorboard"],
    "video": ["PIL"],
    "wandb": ["wandb"],
}


def require_extra(extra: str, feature: str) -> None:
    """Raise MissingExtraError, naming `feature`, unless every module of `extra` is installed."""
    if not all(map(find_spec, MODULES_BY_EXTRA[extra])):
        raise MissingExtraError(feature, extra)
