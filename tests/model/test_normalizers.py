"""The running statistics of observations and rewards."""

import pytest
import torch

from latentzero.config.schema import ModelConfig
from latentzero.core.specs import ObservationSpec
from latentzero.model.encoders.leafwise import LeafwiseEncoder
from latentzero.model.normalizers import RewardNormalizer, RobustNormalizer, RunningMeanStd
from latentzero.model.value_bins import ValueBins

SAMPLE_COUNT = 2000
TIME = torch.linspace(0, 1, SAMPLE_COUNT)


def sample_noise(*shape, seed=0):
    return torch.randn(SAMPLE_COUNT, *shape, generator=torch.Generator().manual_seed(seed))


NOISE, OTHER_NOISE = sample_noise(), sample_noise(seed=1)
FEATURES = {
    "normal": NOISE,
    "offset": 1000 + NOISE,
    "tiny": 1e-6 * NOISE,
    "binary": (NOISE > 0).float(),
    "sparse-binary": 0.1 + (NOISE > 1).float(),
    "sparse": (NOISE > 0.8) * OTHER_NOISE.abs(),
    "drifting": 100 * TIME + 0.01 * NOISE,
    "widening": NOISE * 1e4 ** (TIME - 1),
    "heavy-tailed": NOISE.exp(),
    "jitter-then-motion": torch.where(TIME < 0.8, 1e-9, 1.0) * NOISE,
}
SENTINEL_INDICES = {"first": [0], "late": [1500], "recurring": slice(0, None, 5), "first-batch": slice(100)}


def fit_normalizer(values):
    normalizer = RobustNormalizer(1, values.dtype)
    for batch in values.unsqueeze(1).split(100):
        normalizer.update(batch)
    return normalizer


def standardize(values):
    return ((values - values.double().mean()) / values.double().std(correction=0)).float()


def make_encoder(*specs):
    encoder = LeafwiseEncoder(specs, ModelConfig(), None)
    return encoder, encoder.make_dynamics(4, ModelConfig(), 5)


@pytest.mark.parametrize("normalizer_type", [RunningMeanStd, RobustNormalizer])
def test_normalization_is_invariant_to_offset_and_scale(normalizer_type):
    data = torch.stack([1000 + NOISE, 1e-6 * NOISE, torch.full_like(NOISE, 0.7)], 1)
    normalizer = normalizer_type(3)
    for batch in data.split(70):
        normalizer.update(batch)
    expected = torch.stack([standardize(NOISE), standardize(NOISE), 0 * NOISE], 1)
    torch.testing.assert_close(normalizer(data), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("values", FEATURES.values(), ids=FEATURES)
def test_feature_without_sentinels_is_standardized(values):
    normalized = fit_normalizer(values)(values.unsqueeze(1)).squeeze(1)
    torch.testing.assert_close(normalized, standardize(values), atol=1e-3, rtol=0)


@pytest.mark.parametrize("sentinel", [-9999, 1e30, -3.4e38])
@pytest.mark.parametrize("indices", SENTINEL_INDICES.values(), ids=SENTINEL_INDICES)
def test_sentinels_do_not_change_the_statistics(sentinel, indices):
    is_sentinel = torch.zeros(SAMPLE_COUNT, dtype=torch.bool)
    is_sentinel[indices] = True
    for name in FEATURES.keys() - {"jitter-then-motion"}:
        values, inliers = FEATURES[name].masked_fill(is_sentinel, sentinel), FEATURES[name][~is_sentinel]
        normalizer = fit_normalizer(values)
        assert normalizer.scale.item() == pytest.approx(inliers.std(correction=0).item(), rel=1e-3), name
        assert normalizer.shift.item() == pytest.approx(inliers.mean().item(), rel=1e-3), name
        assert 4 < normalizer(values[is_sentinel, None]).abs().max() < 25, name


def test_rare_signal_above_noise_keeps_its_resolution():
    values = 1e-4 * NOISE
    values[::100] = torch.linspace(1, 3, 20)
    normalized = fit_normalizer(values)(torch.tensor([[0.0], [1], [2], [3]])).squeeze(1)
    assert normalized.diff().min() > 0.5
    assert normalized.max() < 10


def test_float64_offset_is_subtracted_before_the_cast():
    values = 1.8e9 + 10 * NOISE.double()
    normalized = fit_normalizer(values)(values.unsqueeze(1)).squeeze(1)
    torch.testing.assert_close(normalized, standardize(NOISE), atol=1e-4, rtol=0)


def test_delta_scale_excludes_sentinels_and_includes_jumps_within_the_range():
    encoder, dynamics = make_encoder(ObservationSpec((), "vector", (2,), "float32"))
    clean = torch.stack([(20 * TIME).sin(), 10 * TIME % 1], 1)
    values = clean.clone()
    values[::50, 0] = -9999
    encoder.update_normalizers(
        (values[:-1],), (values[1:],), torch.zeros(len(values) - 1, dtype=torch.bool), dynamics
    )
    expected = clean.diff(dim=0).square().mean(0).sqrt() / clean.std(0)
    torch.testing.assert_close(dynamics.delta_scale, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("sentinel", [-9999, 3e38])
def test_sentinel_in_a_float_image_does_not_change_the_scale(sentinel):
    encoder, dynamics = make_encoder(ObservationSpec((), "image", (1, 8, 8), "float32"))
    images = sample_noise(1, 8, 8)
    images[0, 0, 3, 5] = sentinel
    assert encoder((images,)).isfinite().all()
    encoder.update_normalizers((images,), (images,), torch.zeros(len(images), dtype=torch.bool), dynamics)
    assert encoder.images[0].normalizer.scale.mean().item() == pytest.approx(1, rel=0.02)


def test_decode_inverts_the_encoder():
    encoder, dynamics = make_encoder(
        ObservationSpec(("a",), "categorical", (2,), "int64", sizes=(2, 9), starts=(0, 0)),
        ObservationSpec(("b",), "vector", (1, 2), "float64"),
        ObservationSpec(("c",), "vector", (), "uint8"),
    )
    index, vectors = torch.arange(SAMPLE_COUNT), 1.8e9 + 10 * sample_noise(1, 2).double()
    vectors[::50, 0, 0] = 1.8e9 - 9999
    observation = (torch.stack([index % 2, index % 9], 1), vectors, index.to(torch.uint8))
    encoder.update_normalizers(
        observation, observation, torch.zeros(len(observation[0]), dtype=torch.bool), dynamics
    )
    torch.testing.assert_close(encoder.decode(encoder(observation)), observation, rtol=0, atol=0.01)


@pytest.mark.parametrize("outlier", [1e3, -1e6, 1e11])
def test_outlier_reward_keeps_the_scale_and_fits_in_the_bins(outlier):
    normalizer, bins = RewardNormalizer(), ValueBins(0.99)
    bins.update(normalizer.update(torch.tensor([outlier])))
    bins.update(normalizer.update(torch.tensor([0.0, 1.0, 3.0]).repeat(100)))
    assert normalizer.scale.item() == pytest.approx(2)
    targets = normalizer(torch.tensor([1, 200, outlier, 10 * outlier]))
    torch.testing.assert_close(bins.decode(bins.encode(targets).log()), targets, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "rewards",
    [NOISE, NOISE.abs() ** 4, torch.where(NOISE > 2, -100.0, -1.0), (NOISE > 3).float()],
    ids=["normal", "wide", "cliff", "sparse"],
)
def test_ordinary_rewards_keep_the_default_bins(rewards):
    normalizer, bins = RewardNormalizer(), ValueBins(0.99)
    bins.update(normalizer.update(rewards))
    magnitudes = rewards[rewards != 0].abs()
    assert normalizer.scale.item() == pytest.approx(
        max(magnitudes.mean(), magnitudes.max() / 100).item(), rel=1e-5
    )
    assert torch.equal(bins.support, ValueBins(0.99).support)
    assert (bins.compute_outlier_scale(sample_noise(len(bins.support))) == 1).all()


@pytest.mark.parametrize("values", [0.1 + (NOISE > 2.3).float(), (NOISE > 2) * OTHER_NOISE.abs()])
@pytest.mark.parametrize("sentinel_indices", [[], [1500]])
def test_rarely_nonzero_feature_is_neither_magnified_nor_compressed(values, sentinel_indices):
    normalizer = fit_normalizer(values.index_fill(0, torch.tensor(sentinel_indices).long(), -9999))
    normalized = normalizer(values.unsqueeze(1))
    offsets = (normalized - normalized.median())[values != values.median()]
    assert offsets.square().mean().sqrt().item() == pytest.approx(3, rel=0.01)


def test_delta_scale_excludes_steps_into_terminal_states():
    encoder, dynamics = make_encoder(ObservationSpec((), "vector", (1,), "float32"))
    values, terminated = NOISE.unsqueeze(1), torch.arange(SAMPLE_COUNT) % 10 == 0
    next_values = torch.where(terminated.unsqueeze(1), OTHER_NOISE.unsqueeze(1), values + 0.1)
    encoder.update_normalizers((values,), (next_values,), terminated, dynamics)
    assert dynamics.delta_scale.item() == pytest.approx(0.1, rel=0.05)
