"""Choosing the encoder, and building the world model around it."""

from torch import nn

from latentzero.config.schema import Config
from latentzero.core.specs import EnvSpecs
from latentzero.model.board.encoder import BoardEncoder
from latentzero.model.distributions import make_action_adapter
from latentzero.model.encoders.base import Encoder
from latentzero.model.encoders.leafwise import LeafwiseEncoder
from latentzero.model.keypoints.encoder import KeypointEncoder
from latentzero.model.landmarks.encoder import LandmarkEncoder
from latentzero.model.world_model import WorldModel


def make_encoder(specs: EnvSpecs, config: Config, custom_module: nn.Module | None = None) -> Encoder:
    if config.landmarks.count and custom_module is None:
        return LandmarkEncoder(specs.observations[0], config.landmarks, config.model.channels)
    if config.model.keypoints and custom_module is None:
        return KeypointEncoder(specs.observations, config.model)
    if config.model.board_channels and custom_module is None:
        return BoardEncoder(specs.observations[0], config.model, make_action_adapter(specs.actions).input_dim)
    return LeafwiseEncoder(specs.observations, config.model, custom_module)


def make_world_model(specs: EnvSpecs, config: Config, custom_encoder: nn.Module | None = None) -> WorldModel:
    encoder = make_encoder(specs, config, custom_encoder)
    return WorldModel(specs, encoder, config.model, config.context, config.gamma)
