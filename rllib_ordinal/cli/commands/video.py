"""Films episodes. Gymnasium's RecordVideo needs MoviePy, and holds every frame in memory."""

import itertools
from pathlib import Path
from typing import Any

import gymnasium as gym

from rllib_ordinal.errors import OrdinalError


class Film(gym.Wrapper):
    """Writes the first episodes as `episode-N.mp4`, numbered past any that the folder has."""

    def __init__(self, env: gym.Env, folder: Path, episodes: int) -> None:
        super().__init__(env)
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise OrdinalError(
                f"{env.unwrapped} cannot be filmed: it has no rgb_array render mode."
            )
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._left = folder, episodes
        self._writer: Any = None
        self._opening: Any = None  # an episode that is reset and never played gets no file

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._finish()
        start = self.env.reset(**options)
        self._opening = self._frame() if self._left else None
        return start

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._opening is not None:
            self._begin()
        step = self.env.step(action)
        if self._writer:
            self._writer.append_data(self._frame())
        return step

    def close(self) -> None:
        self._finish()
        super().close()

    def _frame(self) -> Any:
        try:
            return self.env.render()
        except gym.error.DependencyNotInstalled as error:
            raise OrdinalError(f"{error}\npip install 'rllib_ordinal[video]'") from None

    def _begin(self) -> None:
        import imageio.v2 as imageio

        paths = (self._folder / f"episode-{number}.mp4" for number in itertools.count(1))
        path = next(path for path in paths if not path.exists())
        rate = self.env.metadata.get("render_fps") or 30
        self._writer = imageio.get_writer(path, fps=rate, macro_block_size=2)
        self._writer.append_data(self._opening)
        self._opening, self._left = None, self._left - 1

    def _finish(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
