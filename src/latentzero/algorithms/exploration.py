"""When to reward novelty: while the env's rewards give no reason to prefer one state to another.

That holds as long as each reward follows from its action alone, as a constant or a cost of effort does, or is
one of a few tiny costs. With any other rewards the bonus is never enabled, so it cannot distract from them.
"""

import torch
from torch import Tensor, nn

from latentzero.core.distributed import all_gather_object, all_reduce_sum
from latentzero.core.pytree import tree_index
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import Rollout
from latentzero.data.visit_counter import VisitCounter
from latentzero.model.novelty import GROUP_SIZE, REFERENCE_COUNT
from latentzero.model.world_model import WorldModel

MAX_INFORMATIVE_STEPS = 8  # One success is too little to learn from, so the bonus fades over this many.
# The full weight must outweigh costs that the agent can avoid. Without those, it only leaves more to unlearn.
NO_AVOIDABLE_COST_FACTOR = 0.05
NO_AVOIDABLE_COST_COUNT_UNIT = 5  # It brings novelty by counts to about the size of that by distance.
# The bonus may keep the agent from a terminal goal. So it ends this many iterations after a first success.
ITERATIONS_AFTER_SUCCESS = 32
# Without any costs, a goal is worth one unit. The bonus then continues at this factor, and is worth less.
COST_FREE_FACTOR = 0.004
# In the env's own units. Such costs usually accompany a goal, but may be the whole task, so they get a limit.
MAX_TINY_COST, MAX_TINY_COST_VALUES, MAX_TINY_COST_ITERATIONS = 0.01, 3, 300
# A critic that was just reset sees only the costs. An actor that followed it would stop trying for the goal.
CRITIC_ONLY_ITERATIONS = 12
MIN_MEAN_VISITS = 2  # With fewer, the observations do not repeat, and their counts say nothing.
MAX_FITTED_STEPS = 256
TOLERANCE = 1e-3  # Of a reward's prediction, relative to the largest reward of the first rollout.


class ExplorationSchedule(nn.Module):
    coefficients: Tensor  # Of the reward as a quadratic function of the action. Fitted to the first rollout.
    tolerance: Tensor
    has_tiny_costs: Tensor
    informative_steps: Tensor  # Those whose reward the fit does not explain.
    critic_only_iterations: Tensor  # Those that remain.
    progress: Tensor  # The bonus fades as this goes from 0 to 1. It is -1 before the first rollout.

    def __init__(self, replay: ReplayBuffer, action_input_dim: int, initial_weight: float) -> None:
        super().__init__()
        self.replay, self.visit_counter, self.initial_weight = replay, VisitCounter(replay), initial_weight
        self.register_buffer("coefficients", torch.zeros(1 + 2 * action_input_dim, dtype=torch.float64))
        self.register_buffer("tolerance", torch.zeros((), dtype=torch.float64))
        self.register_buffer("has_tiny_costs", torch.tensor(False))
        self.register_buffer("informative_steps", torch.tensor(0))
        self.register_buffer("critic_only_iterations", torch.tensor(0))
        self.register_buffer("progress", torch.tensor(-1.0))

    @property
    def _has_costs(self) -> bool:
        return bool(self.coefficients.any())

    @property
    def _has_avoidable_costs(self) -> bool:
        return bool(self.coefficients[1:].any() or self.has_tiny_costs)

    @property
    def _is_bonus_large(self) -> bool:
        return bool(0 <= self.progress < 1) and (self._has_costs or not self.informative_steps)

    @torch.no_grad()
    def set_bonus(self, model: WorldModel) -> float:
        """Set the novelty bonus and replay's focus for the next iteration, and return the bonus's weight."""
        replay = self.replay
        replay.clear_focus()
        model.novelty.is_enabled = 0 <= float(self.progress) < 1
        if not model.novelty.is_enabled:
            return 0.0
        weight = self.initial_weight * (1 - float(self.progress))
        if not self._has_avoidable_costs:
            weight *= NO_AVOIDABLE_COST_FACTOR if self._is_bonus_large else COST_FREE_FACTOR
        if self.informative_steps:  # Uniform sampling would seldom show a first success to the model.
            replay.set_focus(replay.find_positive_rewards())
        elif self._set_count_bonus(model, weight):
            return weight
        model.novelty.update(model.encoder(replay.sample_observations(2 * REFERENCE_COUNT)), weight)
        return weight

    def _set_count_bonus(self, model: WorldModel, weight: float) -> bool:
        """Return False, and change nothing, unless replay holds few distinct observations, some rare."""
        indices, counts = self.visit_counter.count_visits()
        has_rare_observation = counts.min() * GROUP_SIZE < counts.sum()  # A group would usually lack it.
        if len(counts) > REFERENCE_COUNT or counts.mean() < MIN_MEAN_VISITS or not has_rare_observation:
            return False
        latents = model.encoder(self.replay.read_observations(*self.replay.from_flat_indices(indices)))
        unit = 1 if self._has_avoidable_costs else NO_AVOIDABLE_COST_COUNT_UNIT
        model.novelty.update_from_counts(latents, torch.from_numpy(counts).to(latents), weight, unit)
        self.replay.set_focus(indices)  # The model learns the path to a rare observation from few visits.
        return True

    def update_progress(self, model: WorldModel, rollout: Rollout) -> None:
        self.critic_only_iterations.sub_(1).clamp_min_(0)
        if self.progress >= 1:
            return
        was_bonus_large = self._is_bonus_large
        new_count = self._count_informative_steps(model, rollout)
        self.progress += new_count / MAX_INFORMATIVE_STEPS
        if self.has_tiny_costs:
            self.progress += 1 / MAX_TINY_COST_ITERATIONS
        elif self._has_costs and self.informative_steps:
            self.progress += 1 / ITERATIONS_AFTER_SUCCESS
        self.informative_steps += new_count
        if was_bonus_large and not self._is_bonus_large:
            model.novelty.weight.zero_()
            # The values of a large bonus would take long to decay, and until then outweigh a terminal goal.
            for parameter in model.critic.linears[-1].parameters():
                parameter.detach().zero_()
            self.critic_only_iterations.fill_(CRITIC_ONLY_ITERATIONS * self._has_avoidable_costs)

    def _count_informative_steps(self, model: WorldModel, rollout: Rollout) -> int:
        steps = tree_index(rollout.next_steps._replace(observation=()), rollout.valid)
        action, reward = model.action_adapter.encode(steps.action).cpu().double(), steps.reward.cpu().double()
        terms = torch.cat([action.new_ones(len(action), 1), action, action.square()], 1)
        if self.progress < 0:
            # Every rank fits the steps of rank 0, so that all follow one schedule.
            self._fit_rewards(*all_gather_object((terms[:MAX_FITTED_STEPS], reward[:MAX_FITTED_STEPS]))[0])
        is_unexpected = (terms @ self.coefficients - reward).abs() > self.tolerance
        # A termination that ends a stream of costs is a goal. A reward that the agent can forfeit, by a
        # termination or by its action, is already a task to learn.
        terminated = steps.terminated.cpu()
        count = (is_unexpected | terminated & (reward < 0) & ~self.has_tiny_costs).sum()
        can_forfeit = (terminated | self._has_avoidable_costs) & (reward > 0) & ~is_unexpected
        count += MAX_INFORMATIVE_STEPS * can_forfeit.sum()
        return int(all_reduce_sum(count.to(steps.reward.device)))

    def _fit_rewards(self, terms: Tensor, reward: Tensor) -> None:
        # Relative to one reward, a constant is also predicted for the actions that have not occurred.
        self.coefficients.copy_(torch.linalg.pinv(terms) @ (reward - reward[0]))
        self.coefficients[0] += reward[0]
        self.tolerance.fill_(TOLERANCE * reward.abs().max())
        self.progress.zero_()
        is_fitted = ((terms @ self.coefficients - reward).abs() <= self.tolerance).all()
        is_tiny = ((reward >= -MAX_TINY_COST) & (reward <= 0)).all()
        if not is_fitted and is_tiny and len(reward.unique()) <= MAX_TINY_COST_VALUES:
            self.has_tiny_costs.fill_(True)
            # The interval around this constant holds every cost from the largest to 0.
            self.coefficients.zero_()[0] = reward.min() / 2
            self.tolerance.copy_(-reward.min() / 2)
