"""Small tasks with 64 × 64 RGB observations, each of which tests one property of an image encoder.

    latentzero train examples.pixel_tasks:PixelReach-v0 --policy unizero_ppo

Positions are (y, x), from -1 to 1. Each env's `state` holds the values that its image shows.
"""

import gymnasium as gym
import numpy as np

SIZE = 64
PIXEL_CENTERS = (2 * np.arange(SIZE, dtype=np.float32) + 1) / SIZE - 1
IMAGE_SPACE = gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)
RED, GREEN, BLUE, WHITE = (230, 40, 40), (40, 230, 40), (40, 40, 230), (255, 255, 255)


def draw_box(image: np.ndarray, center, half_size, color) -> None:
    """Draw an antialiased rectangle. `half_size` is in pixels: one number, or one for each axis."""
    distance = abs(PIXEL_CENTERS - np.reshape(center, (2, 1))) * SIZE / 2
    rows, columns = np.clip(np.reshape(half_size, (-1, 1)) + 0.5 - distance, 0, 1)
    region = np.ix_(rows > 0, columns > 0)
    coverage = np.outer(rows, columns)[region][..., None]
    image[region] = (coverage * color + (1 - coverage) * image[region]).round()


class Reach(gym.Env):
    """Move the blue square to the red one. The action is a velocity, and each step costs the distance."""

    observation_space = IMAGE_SPACE
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.85, 0.85, (2, 2))  # The agent and the target.
        return self._draw_observation(), {}

    def step(self, action):
        self.state[0] = np.clip(self.state[0] + 0.15 * np.clip(action, -1, 1), -0.9, 0.9)
        reward = -float(np.linalg.norm(self.state[0] - self.state[1]))
        return self._draw_observation(), reward, False, False, {}

    def _draw_background(self) -> np.ndarray:
        return np.zeros(IMAGE_SPACE.shape, np.uint8)

    def _draw_observation(self) -> np.ndarray:
        image = self._draw_background()
        draw_box(image, self.state[1], 3, RED)
        draw_box(image, self.state[0], 2, BLUE)
        return image


class ScrollingReach(Reach):
    """`Reach` on a colored texture that scrolls, so that nearly every pixel changes in every step."""

    texture = np.random.default_rng(0).integers(50, 180, (16, 64, 3), np.uint8).repeat(4, 0).repeat(4, 1)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.offset = int(self.np_random.integers(self.texture.shape[1]))
        return super().reset()

    def _draw_background(self) -> np.ndarray:
        self.offset += 3
        return self.texture.take(self.offset + np.arange(SIZE), axis=1, mode="wrap")


class Catch(gym.Env):
    """Move the paddle under a ball of 2 × 2 pixels that falls at an angle. Both are white.

    A catch pays 1 and a miss pays -1.
    """

    observation_space = IMAGE_SPACE
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start_x, end_x, paddle_x = self.np_random.uniform(-0.8, 0.8, 3)
        self.state = np.array([[-0.9, start_x], [0.9, paddle_x]])  # The ball and the paddle.
        self.velocity = np.array([1.7, end_x - start_x]) / 12
        return self._draw_observation(), {}

    def step(self, action):
        ball, paddle = self.state
        ball += self.velocity
        paddle[1] = np.clip(paddle[1] + 0.2 * (int(action) - 1), -0.8, 0.8)
        has_landed = bool(ball[0] > 0.75)
        reward = has_landed * (1.0 if abs(ball[1] - paddle[1]) < 0.22 else -1.0)
        return self._draw_observation(), reward, has_landed, False, {}

    def _draw_observation(self) -> np.ndarray:
        image = np.zeros(IMAGE_SPACE.shape, np.uint8)
        draw_box(image, self.state[0], 1, WHITE)
        draw_box(image, self.state[1], (1, 6), WHITE)
        return image


class Colors(gym.Env):
    """Step towards the green square. The red and blue ones have the same size and the same mean intensity.

    The agent is white, and each step pays the reduction of its distance to the green square.
    """

    observation_space = IMAGE_SPACE
    action_space = gym.spaces.Discrete(5)
    moves = 0.15 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.85, 0.85, (4, 2))  # White, green, red and blue.
        return self._draw_observation(), {}

    def step(self, action):
        agent, target = self.state[:2]
        previous_distance = np.linalg.norm(agent - target)
        agent[:] = np.clip(agent + self.moves[action], -0.9, 0.9)
        reward = float(previous_distance - np.linalg.norm(agent - target))
        return self._draw_observation(), reward, False, False, {}

    def _draw_observation(self) -> np.ndarray:
        image = np.zeros(IMAGE_SPACE.shape, np.uint8)
        for center, color in zip(self.state[::-1], (BLUE, RED, GREEN, WHITE), strict=True):
            draw_box(image, center, 2, color)
        return image


gym.register("PixelReach-v0", Reach, max_episode_steps=25)
gym.register("PixelScrollingReach-v0", ScrollingReach, max_episode_steps=25)
gym.register("PixelCatch-v0", Catch)
gym.register("PixelColors-v0", Colors, max_episode_steps=20)
