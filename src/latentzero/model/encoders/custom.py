"""A user's module as an encoder."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from latentzero.core.errors import SettingError
from latentzero.core.specs import ObservationSpec
from latentzero.core.step_batch import ObservationBatch

MAX_ABS_OUTPUT = 1e15  # A sentinel such as 1e30 would overflow the variance in the layer norm that follows.


class CustomEncoderWrapper(nn.Module):
    """`module` gets one tensor, or for Dict and Tuple spaces a dict of tensors under dotted names."""

    def __init__(self, module: nn.Module, specs: tuple[ObservationSpec, ...], output_dim: int) -> None:
        super().__init__()
        # Always in evaluation mode: dropout or batch statistics would make acting and learning disagree.
        self.module, self.specs = copy.deepcopy(module).cpu().eval(), specs
        # Inputs are float32, unless all of the module's weights have one other dtype.
        dtypes = {
            value.dtype for value in chain(module.parameters(), module.buffers()) if value.is_floating_point()
        }
        self.input_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        try:
            with torch.no_grad():
                sample = self._call_module(
                    tuple(torch.zeros(2, *spec.shape, dtype=torch.long) for spec in specs)
                )
        except Exception as error:
            raise SettingError(
                f"encoder: it failed on a batch of this env's observations: {error}"
            ) from error
        self.projection = nn.Linear(sample.shape[1], output_dim)

    def _call_module(self, observation: ObservationBatch) -> Tensor:
        leaves = {
            ".".join(map(str, spec.path)): leaf if spec.kind == "categorical" else leaf.to(self.input_dtype)
            for spec, leaf in zip(self.specs, observation, strict=True)
        }
        return self.module(leaves.get("", leaves)).flatten(1).float().clamp(-MAX_ABS_OUTPUT, MAX_ABS_OUTPUT)

    def forward(self, observation: ObservationBatch) -> Tensor:
        return self.projection(self._call_module(observation))
