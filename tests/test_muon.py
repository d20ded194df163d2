"""The optimiser of policies that learn to see."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kinelex.training import muon


@given(st.integers(32, 48), st.integers(128, 160), st.booleans(), st.floats(-6, 6), st.integers(0, 99))
def test_orthogonalizing_keeps_directions_and_evens_out_lengths_at_any_scale(rows, columns, tall, power, seed):
    noise = torch.randn(2, rows, columns, generator=torch.Generator().manual_seed(seed))
    left, _, right = torch.linalg.svd(noise.mT if tall else noise, full_matrices=False)
    result = muon.orthogonalize(left * torch.logspace(power, power - 1, rows) @ right)
    lengths = left.mT @ result @ right.mT
    diagonal = lengths.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(lengths, diagonal.diag_embed(), atol=1e-3, rtol=0)
    assert diagonal.min() > 0.65
    assert diagonal.max() < 1.25


def test_steps_agree_with_pytorchs_own_and_a_convolution_steps_as_its_matrix():
    torch.manual_seed(0)
    kernels = [nn.Parameter(torch.randn(32, 8, 3, 3)) for _ in range(2)]
    flat = [nn.Parameter(kernel.detach().flatten(1).clone()) for kernel in kernels]
    ours = muon.Muon(kernels, weight_decay=0.2)
    # PyTorch's steps have an RMS of 0.2 learning rates.
    ratio = muon.STEP_SIZE / 0.2
    options = {"weight_decay": 0.2 / ratio, "ns_steps": muon.ITERATIONS, "adjust_lr_fn": "match_rms_adamw"}
    theirs = torch.optim.Muon(flat, 0.1 * ratio, **options)
    for _ in range(5):
        for kernel, matrix in zip(kernels, flat, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        ours.step(0.1)
        theirs.step()
    torch.testing.assert_close([kernel.flatten(1) for kernel in kernels], flat, atol=0.01, rtol=0)


def test_only_wide_trained_layers_are_matrices():
    wide, frozen = nn.Conv2d(3, 32, 4), nn.Linear(64, 64).requires_grad_(False)
    network = nn.ModuleList([wide, frozen, nn.Linear(64, 2), nn.Embedding(64, 64)])
    assert [id(weight) for weight in muon.matrices(network)] == [id(wide.weight)]
