"""Fitting one image leaf's features to frames, without rewards or labels."""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from latentzero.core.distributed import all_gather_object, all_reduce_max
from latentzero.losses.metrics import Metrics, average_metrics
from latentzero.model.encoders.base import OptimizerFactory
from latentzero.model.keypoints.detector import KeypointDetector, get_cell_colors
from latentzero.model.keypoints.features import PRESENCE_PIXELS, ImageFeatures

UPDATE_COUNT, BATCH_SIZE, LEARNING_RATE = 200, 12, 2e-2
REFIT_FRACTION = 0.2  # A later fit's update count and learning rate, relative to the first fit's.
FRAME_COUNT = 384  # Sampled for each fit.
MAX_BACKGROUND_VALUES = 5_000_000  # Limits the frames from which the background is estimated.
MIN_BACKGROUND_FRAME_COUNT = 9
# Below 1, soft assignments cost more than hard ones, so keypoints that share an object compete for it.
ENTROPY_WEIGHT = 0.7
NEW_COLOR_DISTANCE = 0.4  # From every prototype, in units of the contrast.


def fit_features(
    features: ImageFeatures,
    sample_images: Callable[[int], Tensor],
    generator: Generator,
    make_optimizer: OptimizerFactory,
    is_first_fit: bool,
) -> Metrics:
    """`sample_images` takes a frame count."""
    foreground, detector = features.foreground, features.detector
    max_count = MAX_BACKGROUND_VALUES // foreground.spec.size
    images = sample_images(min(max(max_count, MIN_BACKGROUND_FRAME_COUNT), FRAME_COUNT))
    if is_first_fit:
        foreground.fit(images)
    foreground.clear_background(images)
    batches = [features.preprocess(sample_images(BATCH_SIZE)) for _ in range(FRAME_COUNT // BATCH_SIZE)]
    grid, thumbnails = map(torch.cat, zip(*batches, strict=True))
    features.scene.add_components(thumbnails)
    _activate_keypoints(detector, grid, generator, is_first_fit)
    metrics = _train_detector(
        detector, grid, generator, make_optimizer, 1 if is_first_fit else REFIT_FRACTION
    )
    with torch.no_grad():
        max_mass = all_reduce_max(detector(grid).mass.amax((0, 2)))
    detector.is_active &= max_mass * foreground.cell_area > PRESENCE_PIXELS
    return metrics | {"keypoints": detector.is_active.sum().float()}


@torch.no_grad()
def _activate_keypoints(
    detector: KeypointDetector, grid: Tensor, generator: Generator, is_first_fit: bool
) -> None:
    """Give each inactive keypoint a color far from those in use, however few pixels have it.

    The first fit also accepts colors in use, for objects that share one.
    """
    colors, weight = get_cell_colors(grid).mT.flatten(0, 1), grid[:, 0].flatten()
    weight = weight * (2 + torch.rand(weight.shape, generator=generator, device=weight.device))
    cells = weight.nonzero()[:, 0]
    colors, weight = colors[cells], weight[cells]
    distance = torch.full_like(weight, 1e3)
    active_first = detector.is_active.long().argsort(descending=True, stable=True).tolist()
    for index in active_first if len(cells) else ():
        if not detector.is_active[index]:
            best = (weight * (distance + 0.01)).argmax()
            if not is_first_fit and distance[best] < NEW_COLOR_DISTANCE**2:
                break
            if not is_first_fit and detector.is_active.any():
                # With the weights of the keypoint that holds the cell, the nearer prototype wins it.
                frame, cell = divmod(int(cells[best]), grid[0, 0].numel())
                owner = detector.compute_logits(grid[frame, None])[0, :, cell].argmax()
                detector.output_weight[index] = detector.output_weight[owner]
            detector.prototypes[index], detector.is_active[index], weight[best] = colors[best], True, 0
        distance = distance.minimum((colors - detector.prototypes[index]).square().sum(1))
    # Each rank has its own frames, so all take the choice of rank 0.
    for tensor in (detector.prototypes, detector.is_active, detector.output_weight):
        tensor.copy_(all_gather_object(tensor.detach().cpu())[0])


def _train_detector(
    detector: KeypointDetector,
    grid: Tensor,
    generator: Generator,
    make_optimizer: OptimizerFactory,
    budget_scale: float,
) -> Metrics:
    update_count, history = math.ceil(budget_scale * UPDATE_COUNT), []
    optimizer = make_optimizer(dict(detector.named_parameters()), LEARNING_RATE)
    for update_index in range(update_count):
        schedule = min((update_index + 1) / 10, 1, 3 * (1 - update_index / update_count))
        optimizer.learning_rate.fill_(budget_scale * LEARNING_RATE * schedule)
        indices = torch.randint(len(grid), (BATCH_SIZE,), generator=generator, device=grid.device)
        loss = detector.compute_loss(grid[indices], ENTROPY_WEIGHT)
        optimizer.step(loss)
        history.append({"keypoint_loss": loss.detach()})
    return average_metrics(history[-20:])
