"""A replay must give the eager result for the current contents of its inputs."""

import pytest
import torch
import torch.nn.functional as F

from latentzero.core.operation_replay import record_operations


def compute_gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.layer_norm(x @ x.T, (3,)).relu().square().sum(), x)[0]


def accumulate_in_temporaries(x):
    """Each iteration frees tensors of one size, while `kept` must keep its buffer."""
    kept, total = x + 1, torch.zeros_like(x)
    for factor in range(4):
        total += (x * factor).sin().T.contiguous().T
    return kept - total


FUNCTIONS = {
    "backward": compute_gradient,
    "buffer reuse": accumulate_in_temporaries,
    "integer by float": lambda x: (x * 10).long() / 2.5,
    "bfloat16 by float": lambda x: x.bfloat16() * 1.003,
    "several outputs": lambda x: tuple(x.sort(1)),
    "inference mode": torch.inference_mode()(lambda x: F.linear(x[None], x).reshape(-1).softmax(0)),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_replay_matches_eager_on_new_inputs(function):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 4, generator=generator)
    recording = record_operations(lambda: function(x))
    torch.testing.assert_close(recording.result, function(x), rtol=0, atol=0)
    for _ in range(2):
        x.normal_(generator=generator)
        recording.replay()
        torch.testing.assert_close(recording.outputs, function(x), rtol=0, atol=0)


@pytest.mark.parametrize("read", [bool, torch.nonzero, lambda x: x[x > 0]])
def test_recording_refuses_to_read_a_value(read):
    with pytest.raises(RuntimeError, match="on the host"):
        record_operations(lambda: read(torch.ones(1)))


def test_recordings_of_similar_shapes_share_their_buffers():
    buffer_pool, inputs = {}, [torch.arange(float(size)) for size in range(200, 210)]
    recordings = [record_operations(lambda x=x: (x + 1) * (x - 1), buffer_pool) for x in inputs]
    assert sum(map(len, buffer_pool.values())) == 3
    for x, recording in zip(inputs, recordings, strict=True):
        x.mul_(2)
        recording.replay()
        assert torch.equal(recording.outputs, x**2 - 1)
