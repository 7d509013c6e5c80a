"""Draw the frames of a video and save them as an animation."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from latentzero.inference.video_types import Bar, FrameData

# Sizes in pixels.
IMAGE_SIZE = 480  # The longer side of the env's image.
PANEL_WIDTH = 260
MARGIN = 16
ROW_HEIGHT = 17

BACKGROUND_COLOR = "#12161f"
TRACK_COLOR = "#2a3140"
MUTED_COLOR = "#8d97a8"
TEXT_COLOR = "#f0f2f6"
ACCENT_COLOR = "#5b9bff"

LAST_FRAME_DURATION_MS = 1500

_load_font = cache(ImageFont.load_default)


def resize_frame(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels.astype(np.uint8))
    scale = IMAGE_SIZE / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)


def save_animation(frames: list[FrameData], title: str, fps: float, path: Path) -> None:
    """Save a looping animation that pauses on its last frame."""
    row_count = sum(len(bars) + 2 for bars in frames[0].bars.values())
    height = max(frames[0].image.height, 160 + ROW_HEIGHT * row_count)
    images = [_draw_frame(frames, index, title, height) for index in range(len(frames))]
    if path.suffix.lower() == ".gif":
        # One shared palette prevents color flicker and reduces the file size.
        sample = np.concatenate([np.asarray(image) for image in images[:: len(images) // 8 + 1]])
        palette = Image.fromarray(sample).quantize(255, Image.Quantize.FASTOCTREE)
        images = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]
    duration_ms = max(round(100 / fps), 2) * 10  # Browsers slow down frames shorter than 20 ms.
    durations = [duration_ms] * (len(images) - 1) + [LAST_FRAME_DURATION_MS]
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations, loop=0, optimize=False)


def _draw_frame(frames: list[FrameData], index: int, title: str, height: int) -> Image.Image:
    frame, env_image = frames[index], frames[index].image
    image = Image.new("RGB", (env_image.width + PANEL_WIDTH, height), BACKGROUND_COLOR)
    image.paste(env_image, (0, (height - env_image.height) // 2))
    draw, left, right = ImageDraw.Draw(image), env_image.width + MARGIN, image.width - MARGIN
    draw.text((left, 12), title[-26:], TEXT_COLOR, _load_font(16))
    _draw_heading(draw, left, right, 36, f"step {frame.step}", f"return {frame.episode_return:.5g}")
    action_frame = frames[min(index, len(frames) - 2)]  # The final frame has no value or bars of its own.
    _draw_heading(draw, left, right, 66, "value", f"{action_frame.value:.4g}")
    values = np.array([other.value for other in frames[:-1]], float)
    normalized_values = (values - values.min()) / (np.ptp(values) or 1)
    x, y = np.linspace(left, right, len(values)), 140 - 52 * normalized_values
    points = list(zip(x.tolist(), y.tolist(), strict=True))
    draw.line([(left, 145), (right, 145)], TRACK_COLOR)
    draw.line([points[0], *points[: index + 1]], ACCENT_COLOR, 2)
    top = 160
    for heading, bars in action_frame.bars.items():
        _draw_heading(draw, left, right, top, heading, "")
        for row, bar in enumerate(bars, 1):
            _draw_bar(draw, left, right, top + ROW_HEIGHT * row + 10, bar)
        top += ROW_HEIGHT * (len(bars) + 2)
    return image


def _draw_heading(draw: ImageDraw.ImageDraw, left: int, right: int, top: int, label: str, text: str) -> None:
    draw.text((left, top), label, MUTED_COLOR, _load_font(13))
    draw.text((right, top), text, TEXT_COLOR, _load_font(13), anchor="ra")


def _draw_bar(draw: ImageDraw.ImageDraw, left: int, right: int, center_y: int, bar: Bar) -> None:
    text_color, bar_color = (TEXT_COLOR, ACCENT_COLOR) if bar.is_selected else (MUTED_COLOR, MUTED_COLOR)
    start, end = left + 56, right - 40
    draw.text((left, center_y), bar.label[:10], text_color, _load_font(12), anchor="lm")
    draw.text((right, center_y), bar.text, text_color, _load_font(12), anchor="rm")
    draw.rectangle((start, center_y - 4, end, center_y + 4), TRACK_COLOR)
    if length := round(bar.fraction * (end - start)):
        draw.rectangle((start, center_y - 4, start + length, center_y + 4), bar_color)
