"""Small building blocks."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MASKED_LOGIT = -1e30  # Softmax maps it to exactly 0, without the NaN of -inf * 0.


class MLP(nn.Module):
    """Computes in the dtype of its input. With `zero_init_output`, its initial output is 0."""

    def __init__(self, *dims: int, zero_init_output: bool = False) -> None:
        super().__init__()
        linears = [nn.Linear(*pair) for pair in pairwise(dims)]
        for linear in linears:
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)
        if zero_init_output:
            nn.init.zeros_(linears[-1].weight)
            nn.init.zeros_(linears[-1].bias)
        self.linears = nn.ModuleList(linears)
        # At these sizes, nn.Module's dispatch for each layer would cost as much as the arithmetic.
        self._weights: list[tuple[Tensor, Tensor]] = [(linear.weight, linear.bias) for linear in linears]

    @property
    def output_bias(self) -> Tensor:
        return self._weights[-1][1]

    def forward(self, x: Tensor) -> Tensor:
        for depth, (weight, bias) in enumerate(self._weights):
            if x.dtype == torch.float64:
                weight, bias = weight.double(), bias.double()
            x = F.linear(F.silu(x) if depth else x, weight, bias)
        return x


class PaddedGroup(nn.Module):
    """Categorical variables of similar size, which are padded to one size and processed as one tensor."""

    variables: Tensor
    columns: Tensor
    padding: Tensor

    def __init__(self, variables: list[int], offsets: Tensor, sizes: Tensor) -> None:
        """`variables` holds ascending indices into `offsets` and `sizes`."""
        super().__init__()
        offsets, sizes = offsets[variables, None], sizes[variables, None]
        classes = torch.arange(int(sizes.max()))
        padding = classes >= sizes
        self.start = int(offsets[0])
        self.is_contiguous = variables[-1] - variables[0] < len(variables) and not padding.any()
        self.register_buffer("variables", torch.tensor(variables), persistent=False)
        self.register_buffer("columns", (offsets + classes).masked_fill(padding, 0), persistent=False)
        self.register_buffer("padding", padding, persistent=False)

    def select(self, flat: Tensor, fill: float = MASKED_LOGIT) -> Tensor:
        """[..., flat_size] -> [..., variables, classes]"""
        if not self.is_contiguous:
            return flat[..., self.columns].masked_fill(self.padding, fill)
        if self.columns.numel() < flat.shape[-1]:
            flat = flat.narrow(-1, self.start, self.columns.numel())
        return flat.unflatten(-1, self.columns.shape)


class MultiCategoricalLayout(nn.Module):
    """The layout of several categorical variables whose classes are concatenated in one vector."""

    offsets: Tensor
    variable_order: Tensor  # For each variable, its index in the concatenation of the groups.

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes, self.num_variables, self.flat_size = list(sizes), len(sizes), sum(sizes)
        offsets = torch.tensor([0, *accumulate(sizes)][:-1], dtype=torch.long)
        partition = _partition_by_size(sizes)
        self.groups = [PaddedGroup(variables, offsets, torch.tensor(sizes)) for variables in partition]
        self._group_modules = nn.ModuleList(self.groups)  # Moves the groups' buffers with the model.
        grouped_variables = torch.tensor(list(chain(*partition)), dtype=torch.long)
        self.register_buffer("offsets", offsets, persistent=False)
        self.register_buffer("variable_order", grouped_variables.argsort(), persistent=False)

    def merge_groups(self, values: list[Tensor]) -> Tensor:
        """[..., variables] for each group -> [..., num_variables]"""
        return values[0] if len(values) == 1 else torch.cat(values, -1)[..., self.variable_order]

    def center(self, one_hot: Tensor) -> Tensor:
        """Subtract the mean of the `flat_size` values."""
        return one_hot - self.num_variables / self.flat_size

    def one_hot(self, index: Tensor) -> Tensor:
        """[..., num_variables] -> [..., flat_size]"""
        zeros = torch.zeros(*index.shape[:-1], self.flat_size, device=index.device)
        return zeros.scatter_(-1, index + self.offsets, 1.0)


def _partition_by_size(sizes: Sequence[int]) -> list[list[int]]:
    """Group the indices of `sizes` so that padding at most doubles any variable.

    Each group's size is less than half the previous group's, so the number of groups is logarithmic.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if not groups or sizes[groups[-1][0]] > 2 * sizes[index]:
            groups.append([])
        groups[-1].append(index)
    return [sorted(group) for group in groups]
