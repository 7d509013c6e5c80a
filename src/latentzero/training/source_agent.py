"""The agent that `init_from` names: the settings that a new run inherits from it, and its weights."""

from pathlib import Path

from latentzero.config import parsing
from latentzero.config.schema import Config
from latentzero.core.errors import SettingError
from latentzero.core.specs import EnvSpecs, deserialize_specs
from latentzero.inference.agent_file import load_weights, read_agent_file
from latentzero.model.world_model import WorldModel
from latentzero.runs.run_directory import AGENT_FILE
from latentzero.runs.serialization import compute_checksum

# They determine the shapes or the meaning of the weights, so they cannot differ from the source's.
ARCHITECTURE_SETTINGS = (
    "context",
    "observation_kinds",
    "landmarks.count",
    "model.width",
    "model.layers",
    "model.heads",
    "model.hidden",
    "model.head_layers",
    "model.mixture_components",
    "model.categorical_skip",
    "model.board_channels",
    "model.conditional_reward",
    "model.downweight_noise",
    "model.channels",
    "model.keypoints",
)
# The critic was fitted under the source's discount, so that is the default.
DISCOUNT_SETTINGS = ("ppo.gamma", "search.gamma")
OPTIONAL_MODULE_PREFIXES = ("ensemble.", "encoder.decoders.")  # Either model may lack these.


def find_agent_file(init_from: str) -> Path:
    path = Path(init_from).expanduser()
    return path / AGENT_FILE if path.is_dir() else path


class SourceAgent:
    def __init__(self, path: Path, run_path: Path) -> None:
        if not path.is_file():
            raise SettingError(f"init_from: expected an agent file or a run directory, found no {path}")
        if path.resolve().parent == run_path.resolve():
            raise SettingError(f"out: expected another directory than that of init_from, got {run_path}")
        self.file = read_agent_file(path)
        self.config = parsing.validate_config(self.file.metadata["config"])
        self.specs = deserialize_specs(self.file.metadata["specs"])
        self.fingerprint = f"weights with checksum {compute_checksum(self.file.tensors, '')[:16]}"

    def get_inherited_settings(self, user_config: Config) -> parsing.FlatConfig:
        """Raise SettingError if `user_config` asks for another architecture."""
        source_values = parsing.flatten_config(self.config.model_dump())
        user_values = parsing.flatten_config(user_config.model_dump(exclude_unset=True))
        for name in ARCHITECTURE_SETTINGS:
            if user_values.get(name, source_values[name]) != source_values[name]:
                raise SettingError(
                    f"{name}: expected {source_values[name]!r} as in init_from, got {user_values[name]!r}"
                )
        values = {name: source_values[name] for name in ARCHITECTURE_SETTINGS}
        values = parsing.filter_applicable(self.config, values)
        if not any(spec.kind == "image" for spec in self.specs.observations):
            del values["model.channels"], values["model.keypoints"]
        if self.config.landmarks.count:  # The detector's schedule continues.
            values["landmarks.start"] = self.config.landmarks.start
        # A new decoder's first gradients would disturb the inherited encoder, so this is a default too.
        values["model.reconstruction_weight"] = self.config.model.reconstruction_weight
        values |= dict.fromkeys(DISCOUNT_SETTINGS, self.config.gamma)
        return parsing.filter_applicable(user_config, values)

    def check_specs(self, specs: EnvSpecs) -> None:
        if not specs.is_compatible(self.specs) or specs.mask_size != self.specs.mask_size:
            raise SettingError(
                f"init_from: the env's spaces do not match {self.file.path}: "
                f"expected {self.specs.describe()}, got {specs.describe()}"
            )

    def load_into(self, model: WorldModel) -> int:
        """Returns the number of steps, logged or collected, that the weights were trained on."""
        state = model.state_dict()
        initial = {name: value for name, value in state.items() if name.startswith(OPTIONAL_MODULE_PREFIXES)}
        stored = {
            name: value
            for name, value in self.file.tensors.items()
            if name in state or not name.startswith(OPTIONAL_MODULE_PREFIXES)
        }
        load_weights(model, initial | stored, self.file.path)
        return max(int(model.reward_normalizer.step_count), self.file.metadata["env_step"])
