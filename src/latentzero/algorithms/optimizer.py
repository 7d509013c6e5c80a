"""AdamW with the gradient norm clipped to 1, for one phase of an iteration."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Generator, Tensor, nn
from torch.optim.adamw import adamw

from latentzero.algorithms.preconditioner import Preconditioner, can_precondition
from latentzero.core.distributed import all_reduce_mean
from latentzero.core.pytree import tree_leaves, tree_map
from latentzero.core.state_dict import StateDict, add_prefix, copy_tensors


def iter_minibatches[Tree](samples: Tree, epochs: int, max_size: int, generator: Generator) -> Iterator[Tree]:
    """Shuffled minibatches whose sizes differ by at most 1: a small remainder would give a noisy gradient."""
    sample_count = len(tree_leaves(samples)[0])
    for _ in range(epochs):
        order = torch.randperm(sample_count, generator=generator, device=generator.device)
        for index in order.tensor_split(-(-sample_count // max_size)):
            yield tree_map(partial(torch.index_select, dim=0, index=index), samples)


class Optimizer:
    """Gradients go straight into the step and never into `.grad`, so none can carry over to another phase."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        learning_rate: float,
        weight_decay: float = 0.0,
        precondition: bool = False,
    ) -> None:
        self.parameters = {name: value for name, value in parameters.items() if value.requires_grad}
        self._parameter_list: list[Tensor] = list(self.parameters.values())
        self.weight_decay = weight_decay
        # One flat gradient, so that clipping it and averaging it over ranks are one operation each.
        sizes = [parameter.numel() for parameter in self._parameter_list]
        self._flat_gradient = self._parameter_list[0].new_zeros(sum(sizes), dtype=torch.float32)
        pieces = zip(self.parameters.items(), self._flat_gradient.split(sizes), strict=True)
        gradients = {name: piece.view_as(parameter) for (name, parameter), piece in pieces}
        self._state = {
            "exp_avg": {name: torch.zeros_like(gradient) for name, gradient in gradients.items()},
            "exp_avg_sq": {name: torch.zeros_like(gradient) for name, gradient in gradients.items()},
            "step": dict(zip(gradients, self._flat_gradient.new_zeros(len(sizes)), strict=True)),
        }
        # The fused kernel pairs elements in storage order, and 16 bits round small steps to 0. So a
        # custom encoder's parameter in another layout or dtype is stepped as a contiguous float32 copy.
        self._master_copies = {
            name: value.detach().to(torch.float32).contiguous()
            for name, value in self.parameters.items()
            if value.dtype != torch.float32 or not value.is_contiguous()
        }
        self._preconditioners = {
            name: Preconditioner(
                value, gradients[name], self._state["exp_avg"][name], self._state["exp_avg_sq"][name]
            )
            for name, value in self.parameters.items()
            if precondition and can_precondition(name, value)
        }
        stepped_tensors: dict[str, Tensor] = {**self.parameters, **self._master_copies}
        for name, preconditioner in self._preconditioners.items():
            stepped_tensors[name], gradients[name] = preconditioner.update, preconditioner.rotated_gradient
        self._stepped_tensors, self._gradients = list(stepped_tensors.values()), list(gradients.values())
        # A tensor, so that a captured step follows it. The CUDA kernel reads float32, and the CPU's float64.
        dtype = torch.float64 if self._flat_gradient.is_cpu else torch.float32
        self.learning_rate = self._flat_gradient.new_tensor(learning_rate, dtype=dtype)

    def step(self, loss: Tensor, skip: Tensor | None = None) -> Tensor:
        """Take one step on `loss`, unless the flag `skip` is set. Returns the unclipped gradient norm."""
        gradients = torch.autograd.grad(loss, self._parameter_list, materialize_grads=True)
        with torch.no_grad():
            torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients], out=self._flat_gradient)
            mean_gradient = all_reduce_mean(self._flat_gradient)
            norm = torch.linalg.vector_norm(mean_gradient)
            torch.div(mean_gradient, norm.clamp_min(1), out=self._flat_gradient)
            self._apply_gradients(skip)
        return norm

    def _apply_gradients(self, skip: Tensor | None) -> None:
        for name, master in self._master_copies.items():
            parameter = self.parameters[name]  # It differs if weights were loaded after the last step.
            master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))
        for preconditioner in self._preconditioners.values():
            preconditioner.rotate_gradient()
        exp_avg, exp_avg_sq, step = (list(tensors.values()) for tensors in self._state.values())
        # The AdamW class makes an iteration slower, and imports torch._dynamo, which takes over a second.
        adamw(
            self._stepped_tensors, self._gradients, exp_avg, exp_avg_sq, [], step,
            fused=True, amsgrad=False, maximize=False, found_inf=None if skip is None else skip.float(),
            lr=self.learning_rate, weight_decay=self.weight_decay, beta1=0.9, beta2=0.99, eps=1e-6,
        )  # fmt: skip
        for name, master in self._master_copies.items():
            self.parameters[name].copy_(master)
        if self.weight_decay and self._preconditioners:  # AdamW sees only the updates of these weights.
            decay = self.learning_rate.float() * self.weight_decay * (1 if skip is None else ~skip)
            torch._foreach_mul_([one.weight for one in self._preconditioners.values()], 1 - decay)
        for preconditioner in self._preconditioners.values():
            preconditioner.apply_update()

    @torch.no_grad()
    def finish_iteration(self) -> None:
        """Adapt the preconditioners to the iteration's last gradient. A graph cannot capture this."""
        for preconditioner in self._preconditioners.values():
            preconditioner.adapt()
        self._flat_gradient.zero_()  # It is not saved, so an iteration without a step must not see it.

    def state_dict(self) -> StateDict:
        state = {
            f"{name}.{key}": tensor
            for key, tensors in self._state.items()
            for name, tensor in tensors.items()
        }
        for name, master in self._master_copies.items():
            if self.parameters[name].itemsize < master.itemsize:  # Any other equals its parameter.
                state[f"{name}.master_copy"] = master
        for name, preconditioner in self._preconditioners.items():
            state |= add_prefix(name, preconditioner.state_dict())
        return state

    def load_state_dict(self, state: StateDict) -> None:
        copy_tensors(self.state_dict(), state)
