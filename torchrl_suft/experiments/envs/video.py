"""Streams an env's rendered frames to a video file."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from torchrl_suft.experiments.envs.errors import make_call_error, make_value_error
from torchrl_suft.experiments.errors import UsageError, require

CODECS = {".mp4": ("h264", "yuv420p"), ".gif": ("gif", "rgb8")}  # codec, pixel format
MIN_FRAME_SIDE = 160
DEFAULT_FPS = 30


class VideoRecorder:
    """Creates the file at the first frame. ``env`` must have ``render_mode="rgb_array"``."""

    def __init__(self, env: gym.Env, env_id: str, path: Path) -> None:
        if path.suffix.lower() not in CODECS:
            raise UsageError(f"The video path must end in {' or '.join(CODECS)}, not {path}.")
        require("av", "video")
        self._env, self._env_id, self._path = env, env_id, path
        self._stream: Any = None

    def record_frame(self) -> None:
        import av

        frame = self._render_frame()
        if self._stream is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            codec, pixel_format = CODECS[self._path.suffix.lower()]
            fps = round(self._env.metadata.get("render_fps") or DEFAULT_FPS)
            height, width, _ = frame.shape
            # An absolute path, so that FFmpeg does not parse a colon in it as a protocol.
            self._stream = av.open(str(self._path.absolute()), "w").add_stream(codec, max(fps, 1))
            codec_context = self._stream.codec_context
            codec_context.pix_fmt = pixel_format
            # H.264 needs even sides.
            codec_context.height, codec_context.width = height + height % 2, width + width % 2
        self._stream.container.mux(self._stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

    def close(self) -> None:
        if self._stream is not None:
            with self._stream.container as container:
                container.mux(self._stream.encode())

    def _render_frame(self) -> np.ndarray:
        try:
            frame = self._env.render()
        except Exception as error:
            raise make_call_error(self._env_id, "render", error) from error
        if not (isinstance(frame, np.ndarray) and frame.shape[2:] == (3,)):
            raise make_value_error(self._env_id, "render()", frame, "an array of shape (H, W, 3)")
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = np.rint(frame * 255)
        zoom = max(1, MIN_FRAME_SIDE // min(frame.shape[:2]))
        return frame.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
