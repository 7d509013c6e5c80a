"""Fitting the detector to replayed frames, without rewards or labels.

It is fitted at `landmarks.start`, and again whenever the env step has doubled. In between it is frozen, so
replay can cache each frame's landmarks, and a run encodes a frame two or three times on average.
"""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from latentzero.config.schema import LandmarksConfig
from latentzero.core.distributed import all_reduce_mean
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.losses.metrics import Metrics, average_metrics
from latentzero.model.encoders.base import OptimizerFactory
from latentzero.model.landmarks.detector import Detection, LandmarkDetector
from latentzero.model.landmarks.losses import (
    compute_motion_nll,
    compute_smoothness_loss,
    compute_student_t_density,
)

LEARNING_RATE = 1e-2
REFIT_FRACTION = 0.3  # A later fit's update count and learning rate, relative to the first fit's.
BATCH_SIZE, SEQUENCE_LENGTH = 10, 4
SMOOTHNESS_WEIGHT = 0.3
SATURATION_WEIGHT = 0.1  # A gate that is saturated on the wrong object has no gradient to close it.
PATCH_SIZE, PATCH_SPACING = 10, 32  # Of distractors, in pixels.
DUPLICATE_DISTANCE = 0.02  # Two candidates with a smaller median distance follow the same object.
MIN_MIXTURE_WEIGHT = 0.04  # The fraction of the motion that an object must explain to become a landmark.


def compute_median_distances(detection: Detection) -> Tensor:
    """[objects, objects]: each pair's median distance over the frames that show either, or 0 if none does."""
    position, is_present = detection.position.flatten(0, -3), detection.presence.flatten(0, -3) > 0.5
    distance = (position.unsqueeze(1) - position.unsqueeze(2)).norm(dim=-1)
    return distance.where(is_present | is_present.mT, torch.nan).nanquantile(0.5, dim=0).nan_to_num(0)


class LandmarkUpdater:
    name, start_name = "tracking", "landmarks.start"

    def __init__(
        self,
        detector: LandmarkDetector,
        replay: ReplayBuffer,
        config: LandmarksConfig,
        generator: Generator,
        make_optimizer: OptimizerFactory,
    ) -> None:
        self.detector, self.replay, self.config = detector, replay, config
        self.generator, self.make_optimizer = generator, make_optimizer
        self.start_step = config.start

    def update(self, start: int, stop: int) -> Metrics:
        completed_fit_count, due_fit_count = (
            (step // self.start_step).bit_length() for step in (start, stop)
        )
        if completed_fit_count == due_fit_count:
            return {}
        if is_first_fit := not completed_fit_count:
            self._estimate_background()
        metrics = self._fit_gates(is_first_fit)
        self._assign_landmarks()
        with torch.no_grad():
            self.replay.refresh_frame_cache(self.detector)
        return metrics | {"landmarks": self.detector.active_mask.sum()}

    def _estimate_background(self) -> None:
        """Runs only once, because the gates learn objects by their difference from the background."""
        frames = self.replay.sample_frame_sequences(512, 2).float()
        self.detector.background.copy_(all_reduce_mean(frames[:, 1].quantile(0.5, dim=0)))
        # A median over the pairs that differ, so that a flash of the whole image counts only once.
        motion = frames.diff(dim=1).abs().flatten(1)
        pixel_scale = (motion.sum(1) / motion.count_nonzero(1)).nanquantile(0.5).nan_to_num(1)
        self.detector.pixel_scale.copy_(all_reduce_mean(pixel_scale))

    def _fit_gates(self, is_first_fit: bool) -> Metrics:
        budget_scale = 1 if is_first_fit else REFIT_FRACTION
        update_count, history = max(round(budget_scale * self.config.updates), 1), []
        optimizer = self.make_optimizer(dict(self.detector.named_parameters()), LEARNING_RATE)
        for update_index in range(update_count):
            progress = update_index / update_count
            schedule = min((update_index + 1) / 10, 1, 3 * (1 - progress))
            optimizer.learning_rate.fill_(budget_scale * LEARNING_RATE * schedule)
            # Ramped up, because until the candidates find objects, the smoothest track follows nothing.
            smoothness_weight = SMOOTHNESS_WEIGHT * (min(max(4 * progress - 1, 0), 1) if is_first_fit else 1)
            frames = self.replay.sample_frame_sequences(BATCH_SIZE, SEQUENCE_LENGTH)
            motion_nll, smoothness_loss, saturation = self._compute_losses(frames)
            optimizer.step(motion_nll + smoothness_weight * smoothness_loss + SATURATION_WEIGHT * saturation)
            history.append({"tracking_loss": motion_nll.detach()})
        return average_metrics(history[-50:])

    def _compute_losses(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        detector = self.detector
        detection, logits = detector.detect_candidates(frames + self._sample_distractor_patches(len(frames)))
        position, (y_scale, x_scale) = detection.position, detector.log_scale.exp() + 0.01
        y_density = compute_student_t_density(detector.ys, position[..., :1], y_scale)
        x_density = compute_student_t_density(detector.xs, position[..., 1:], x_scale)
        weights = detector.mixture_logits.softmax(0)
        return (
            compute_motion_nll(frames[:, 1:].float(), y_density, x_density, weights),
            compute_smoothness_loss(position, detection.mass),
            F.relu(logits - 3).mean((0, 2, 3)).sum(),
        )

    def _sample_distractor_patches(self, count: int) -> Tensor:
        """[count, 1, height, width]: static, displaced patches of the background, in half of the sequences.

        Without them, a score digit that has not appeared before is detected as a ball.
        """
        background = self.detector.background
        noise = torch.rand(5, count, 1, generator=self.generator, device=background.device)
        sources, in_patch = [], []
        for size, shift, offset in zip(background.shape, noise[:2], noise[2:4], strict=True):
            coordinates = torch.arange(size, device=background.device)
            sources.append((coordinates + (shift * size).long()) % size)
            in_patch.append((coordinates + (offset * size).long()) % PATCH_SPACING < PATCH_SIZE)
        shifted = background[sources[0].unsqueeze(2), sources[1].unsqueeze(1)] - background.quantile(0.5)
        mask = in_patch[0].unsqueeze(2) & (in_patch[1] & (noise[4] < 0.5)).unsqueeze(1)
        return (shifted * mask).unsqueeze(1)

    @torch.no_grad()
    def _assign_landmarks(self) -> None:
        """Give each inactive landmark the unassigned object of highest weight. Assignments are permanent."""
        detector = self.detector
        detection, _ = detector.detect_candidates(self.replay.sample_frame_sequences(256, 2))
        is_same = all_reduce_mean(compute_median_distances(detection)) < DUPLICATE_DISTANCE
        weights = detector.mixture_logits.softmax(0)
        assigned = detector.assignment.nonzero()[:, 1].tolist()
        for candidate in weights.argsort(descending=True).tolist():
            is_significant = weights[is_same[candidate]].sum() > MIN_MIXTURE_WEIGHT
            is_new = is_significant and not is_same[candidate, assigned].any()
            if is_new and len(assigned) < len(detector.assignment):
                detector.assignment[len(assigned), candidate] = 1
                assigned.append(candidate)
        # A landmark absorbs the weights of its duplicates. Otherwise later fits could train them instead.
        for candidate in assigned:
            duplicates = is_same[candidate] & (detector.assignment.sum(0) == 0)
            weights[candidate] += weights[duplicates].sum()
            weights[duplicates] = 1e-3
        detector.mixture_logits.copy_(weights.log())
