"""Models as a user writes them, with public names only: torch's float32 passes, and a small fault does not."""

import math

import pytest
import torch
import torch.nn.functional as functional

from rudnn_reference import Ball

ROWS, WIDTH, EPS = 64, 96, 1e-5
LABELS = torch.arange(ROWS)
ANGLES = torch.arange(ROWS)[:, None] * 100.0 ** -torch.linspace(0, 1, WIDTH // 2)
COS, SIN = ANGLES.cos().repeat(1, 2), ANGLES.sin().repeat(1, 2)


def rms_norm(x, dy):
    scale = (x.square().mean(-1, keepdim=True) + EPS).rsqrt()
    out = x * scale
    return out, scale * (dy - out * (dy * out).mean(-1, keepdim=True))


def layer_norm(x, dy):
    out, dx = rms_norm(x - x.mean(-1, keepdim=True), dy)
    return out, dx - dx.mean(-1, keepdim=True)


def gelu(x, dy):
    share = 0.5 * (1 + (x / math.sqrt(2)).erf())
    return x * share, dy * (share + x * (-0.5 * x.square()).exp() / math.sqrt(2 * math.pi))


def silu(x, dy):
    gate = x.sigmoid()
    return x * gate, dy * gate * (1 + x * (1 - gate))


def log_softmax(x, dy):
    shifted = x - x.amax(-1, keepdim=True)
    out = shifted - shifted.exp().sum(-1, keepdim=True).log()
    return out, dy - out.exp() * dy.sum(-1, keepdim=True)


def cross_entropy(x, dy):
    logs, _ = log_softmax(x, dy)
    loss = -logs.map(lambda part: part.gather(-1, LABELS[:, None]))
    return loss, dy * (logs.exp() - functional.one_hot(LABELS, WIDTH))


def rope(x, dy):
    def turned(x):
        return Ball.cat([-x[:, WIDTH // 2 :], x[:, : WIDTH // 2]], -1)

    return x * COS + turned(x) * SIN, dy * COS - turned(dy * SIN)


IN_TORCH = {
    rms_norm: lambda x: functional.rms_norm(x, (WIDTH,), eps=EPS),
    layer_norm: lambda x: functional.layer_norm(x, (WIDTH,), eps=EPS),
    gelu: functional.gelu,
    silu: functional.silu,
    log_softmax: lambda x: x.log_softmax(-1),
    cross_entropy: lambda x: functional.cross_entropy(x, LABELS, reduction="none")[:, None],
    rope: lambda x: x * COS + torch.cat([-x[:, WIDTH // 2 :], x[:, : WIDTH // 2]], -1) * SIN,
}


def in_sigmas(error, ball):
    return (error / ball.sigma)[ball.sigma > 0].square().mean().sqrt()


@pytest.mark.parametrize("model", IN_TORCH)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_meets_the_model_and_a_wrong_scale_does_not(model, dtype):
    generator = torch.Generator().manual_seed(0)
    x = (2 * torch.randn(ROWS, WIDTH, generator=generator)).to(dtype).float().requires_grad_()
    out = IN_TORCH[model](x)
    dy = torch.randn(out.shape, generator=generator).to(dtype).float()
    fault = 1.0001 if dtype == torch.float32 else 1.01
    results = out.detach(), *torch.autograd.grad(out, x, dy)
    for got, ball in zip(results, model(Ball.exact(x), Ball.exact(dy)), strict=True):
        ball = ball.stored(dtype)
        error, wrong = got.to(dtype) - ball.mid, (got * fault).to(dtype) - ball.mid
        assert (error.abs() <= ball.rad).all() and (wrong.abs() > ball.rad).any()
        assert in_sigmas(error, ball) < 1.2 and in_sigmas(wrong, ball) > 3
