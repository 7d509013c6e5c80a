"""Adam in the eigenbasis of a weight matrix's gradients: one-sided SOAP (Vyas et al., 2024).

Adam rescales each coordinate alone, so it is slow where a layer's inputs are correlated. In this basis they
are not, and the same accuracy takes fewer updates. With the identity as its basis, it is plain Adam.
"""

import torch
from torch import Tensor

from latentzero.core.state_dict import StateDict

MAX_INPUT_DIM = 512  # Beyond it, the rotations would cost more than the layer's forward and backward pass.
BASIS_INTERVAL = 16  # In iterations. Before the first interval ends, the basis changes at each power of 2.
COVARIANCE_DECAY = 0.5  # At each change of basis.


def can_precondition(name: str, parameter: Tensor) -> bool:
    """True for the library's own linear layers. A custom encoder's matrix may be of any kind and dtype."""
    is_linear = name.endswith(".weight") and parameter.dim() == 2 and not name.startswith("encoder.custom.")
    return is_linear and parameter.shape[1] <= MAX_INPUT_DIM


class Preconditioner:
    """Adam steps `update` by `rotated_gradient`, with the given moments. All have the shape of `weight`."""

    def __init__(self, weight: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        self.weight, self.gradient, self.exp_avg, self.exp_avg_sq = weight, gradient, exp_avg, exp_avg_sq
        self.update, self.rotated_gradient = torch.zeros_like(gradient), torch.zeros_like(gradient)
        self.basis = torch.eye(weight.shape[1], device=weight.device)
        self.covariance = torch.zeros_like(self.basis)
        self.iteration_count = torch.zeros((), dtype=torch.long)

    def rotate_gradient(self) -> None:
        torch.mm(self.gradient, self.basis, out=self.rotated_gradient)

    def apply_update(self) -> None:
        self.weight.addmm_(self.update, self.basis.T)
        self.update.zero_()

    def adapt(self) -> None:
        """Add `gradient` to the covariance. Call it once in each iteration."""
        self.covariance.addmm_(self.gradient.T, self.gradient)
        count = int(self.iteration_count.add_(1))
        if count % BASIS_INTERVAL == 0 or count.bit_count() == 1:
            self._change_basis()

    def _change_basis(self) -> None:
        # In float64 and with a ridge, because the solver may not converge on a rank-deficient matrix.
        covariance = self.covariance.double().nan_to_num_(0, 0, 0)
        covariance.diagonal().add_(1e-9 * covariance.trace())
        basis = torch.linalg.eigh(covariance).eigenvectors.float()
        rotation = self.basis.T @ basis
        self.exp_avg.copy_(self.exp_avg @ rotation)
        self.exp_avg_sq.copy_(self.exp_avg_sq @ rotation.square())
        self.basis.copy_(basis)
        self.covariance.mul_(COVARIANCE_DECAY)

    def state_dict(self) -> StateDict:
        return {"basis": self.basis, "covariance": self.covariance, "iteration_count": self.iteration_count}
