"""Adam and Muon, with gradient clipping, fp16 loss scaling and averaging over processes."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanoturbo.cuda_graph import Scalar
from nanoturbo.distributed import get_world_size
from nanoturbo.model import find_wide_layers

MAX_STACK_ELEMENTS = 1 << 24  # bounds the memory of Muon's temporaries


def get_learning_rate(peak: float, step: int, warmup: int, decay_from: int) -> float:
    """Linear warm-up, then constant, then 1/√step. It does not depend on the run's length, so a
    finished run can be extended. A `warmup` or `decay_from` of 0 disables that phase."""
    return peak * min(step / (warmup or step), 1, math.sqrt((decay_from or step) / step))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each of [N, rows, columns] toward 1, by five Newton-Schulz steps
    X ← P(X·Xᵀ)·X, where P is a quadratic."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT).mT  # the smaller Gram matrix is cheaper

    def evaluate_polynomial(gram: Tensor) -> Tensor:
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        return polynomial

    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if columns < 2 * rows or x.dtype != torch.float32:
        for _ in range(5):
            x = torch.bmm(evaluate_polynomial(torch.bmm(x, x.mT)), x)
        return x
    # A step maps the Gram matrix G to P·G·P, so a wide X can be left out until the end. That
    # needs a third fewer operations, but its rounding errors are too large for bf16.
    gram = torch.bmm(x, x.mT)
    product = polynomial = evaluate_polynomial(gram)
    for _ in range(4):
        gram = torch.bmm(polynomial, torch.bmm(gram, polynomial))
        polynomial = evaluate_polynomial(gram)
        product = torch.bmm(polynomial, product)
    return torch.bmm(product, x)


class Optimizer:
    """Adam, with the gradient averaged over processes and clipped to norm 1.

    With `muon`, wide matrices follow their orthogonalized momentum instead (Keller Jordan's Muon),
    so that rare directions learn as fast as common ones, with a quarter to a half of Adam's state.
    """

    def __init__(
        self,
        module: nn.Module,
        precision: torch.dtype,
        betas: tuple[float, float] = (0.9, 0.99),
        muon: bool = False,
    ) -> None:
        self.parameters = list(module.parameters())
        self.precision = precision
        matrices = [layer.weight for layer in find_wide_layers(module).values()] if muon else []
        dtype = torch.float32 if precision == torch.float32 else torch.bfloat16
        self.momenta = {matrix: torch.zeros_like(matrix, dtype=dtype) for matrix in matrices}
        others = [parameter for parameter in self.parameters if parameter not in self.momenta]
        self.adam = torch.optim.Adam(others, betas=betas, fused=True, capturable=others[0].is_cuda)
        self.loss_scale = others[0].new_tensor(2.0**14)  # keeps fp16 gradients from underflowing

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of `loss`."""
        if self.precision == torch.float16:
            loss = loss * self.loss_scale
        loss.backward()

    @torch.no_grad()
    def step(self, lr: Scalar) -> Tensor:
        """Update the weights, clear the gradient, and return its norm before clipping."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = self.clip_gradients(gradients)
        self.adam.param_groups[0]["lr"] = lr
        self.adam.step()
        matrices_by_shape = defaultdict(list)
        for matrix in self.momenta:
            if matrix.grad is not None:
                matrices_by_shape[matrix.shape].append(matrix)
        for shape, matrices in matrices_by_shape.items():
            stack_size = max(1, MAX_STACK_ELEMENTS // shape.numel())
            for stack in itertools.batched(matrices, stack_size, strict=False):
                self.apply_muon(list(stack), lr)
        for parameter in self.parameters:
            parameter.grad = None
        return norm

    def apply_muon(self, matrices: list[Any], lr: Scalar) -> None:
        """Update matrices of equal shape with batched products."""
        momenta = [self.momenta[matrix] for matrix in matrices]
        gradients = torch.stack([matrix.grad for matrix in matrices]).to(momenta[0].dtype)
        torch._foreach_lerp_(momenta, gradients.unbind(), 0.05)
        nesterov = gradients.lerp_(torch.stack(momenta), 0.95)
        if self.precision != torch.bfloat16:
            nesterov = nesterov.float()  # emulated bf16 products are slow
        step_size = lr * 0.2 * math.sqrt(max(matrices[0].shape))  # matches the RMS of Adam's update
        updates = orthogonalize(nesterov).to(torch.float32, memory_format=torch.contiguous_format)
        torch._foreach_sub_(matrices, updates.mul_(step_size).unbind())

    def clip_gradients(self, gradients: list[Tensor]) -> Tensor:
        if get_world_size() > 1:
            torch._foreach_div_(gradients, get_world_size())
            for request in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                request.wait()
        if self.precision == torch.float16:
            torch._foreach_div_(gradients, self.loss_scale)
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_mul_(gradients, (1 / (norm + 1e-6)).clamp(max=1))
        if self.precision != torch.float16:
            return norm
        # After an overflow, step with a zero gradient and halve the scale. Skipping the step, as
        # GradScaler does, would synchronize with the GPU. At a scale of 1 the NaN stops the run.
        overflow = ~norm.isfinite() & (self.loss_scale > 1)
        for gradient in gradients:
            gradient.masked_fill_(overflow, 0)
        self.loss_scale.mul_(torch.where(overflow, 0.5, 1.002)).clamp_(min=1)
        return norm.masked_fill(overflow, 0)

    def get_tensors(self) -> list[Tensor]:
        return [self.loss_scale, *self.momenta.values()]

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self.adam.state_dict(), "tensors": self.get_tensors()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The parameter groups are kept: they depend on the device, which may have changed."""
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state["adam"]["state"]})
        for tensor, stored in zip(self.get_tensors(), state["tensors"], strict=True):
            tensor.copy_(stored)
