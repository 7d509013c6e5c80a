"""A moving average of the weights, which is what a run evaluates and saves (Polyak and Juditsky, 1992).

Each update moves the policy by noise as well as towards a better one, so the return of the latest weights can
vary widely between iterations. The average reduces that noise, and training never reads it.
"""

import copy

import torch

from latentzero.model.world_model import WorldModel


class WeightAverage:
    def __init__(self, model: WorldModel, average_encoder: bool) -> None:
        """An encoder that is fitted in a phase of its own changes in jumps, so it must not be averaged."""
        self.model = copy.deepcopy(model).requires_grad_(False)
        self._source = model
        self._averaged_names = {
            name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            # Fewer bits would round a small change of the average to 0.
            if parameter.dtype == torch.float32 and (average_encoder or not name.startswith("encoder."))
        }

    def update(self, rate: float) -> None:
        """Move the average towards the model by the fraction `rate`. All other tensors are copied."""
        weights = self._source.state_dict()
        for name, average in self.model.state_dict().items():
            if rate < 1 and name in self._averaged_names:
                average.lerp_(weights[name], rate)
            else:
                average.copy_(weights[name])
