"""An emulator's screen, as the small grey frames that a policy sees."""

import cv2
import numpy as np
from ale_py import ALEInterface
from jaxtyping import UInt8

SIDE = 84  # of a frame, in pixels


class Screen:
    """Shrinks only the bands of the screen that have changed, since shrinking it all takes longer than emulating it.

    On the usual screen of 210 rows, each 5 give exactly 2 of the frame's, so the pixels are those of one whole resize.
    """

    def __init__(self, ale: ALEInterface) -> None:
        self._ale = ale
        height, width = ale.getScreenDims()
        bands = 42 if height == 210 else 1
        self._grey = np.zeros((bands, height // bands, width), np.uint8)
        self._grey_before = self._grey.copy()
        self._small = np.zeros((bands, SIDE // bands, SIDE), np.uint8)

    def draw(self, frame: UInt8[np.ndarray, "84 84"]) -> None:
        """Writes the current screen to `frame`."""
        self._grey, self._grey_before = self._grey_before, self._grey
        width = self._grey.shape[-1]
        self._ale.getScreenGrayscale(self._grey.reshape(-1, width))
        (changed,) = (self._grey != self._grey_before).any((1, 2)).nonzero()
        if len(changed):
            size = (SIDE, len(changed) * self._small.shape[1])
            small = cv2.resize(self._grey[changed].reshape(-1, width), size, interpolation=cv2.INTER_AREA)
            self._small[changed] = small.reshape(len(changed), -1, SIDE)
        frame[:] = self._small.reshape(SIDE, SIDE)
