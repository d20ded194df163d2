"""Pictures of a MuJoCo scene, with or without a display."""

import atexit
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError

LARGEST = 640
"""The longest side that can be rendered, in pixels."""


@cache
def _opengl() -> Any:
    """The process's one context. On Linux it is EGL's, which needs no display, unless MUJOCO_GL chooses another."""
    headless = sys.platform == "linux" and "MUJOCO_GL" not in os.environ
    with suppress(ImportError):  # PyTorch imports it late, and its LLVM crashes the process if Mesa's came first
        import triton  # noqa: F401
    try:
        context = import_module("mujoco.egl" if headless else "mujoco").GLContext(LARGEST, LARGEST)
    except Exception as error:  # each OpenGL loader fails in its own way
        raise KinelexError(
            f"MuJoCo cannot render here ({str(error)[:200]}). On Debian or Ubuntu, run `apt-get install libegl1 "
            "libgl1-mesa-dri`; or install libosmesa6 and set MUJOCO_GL=osmesa."
        ) from error
    atexit.register(context.free)
    return context


class View:
    """One camera of a model. Shadows and reflections are off: in software they take nine tenths of the time."""

    def __init__(self, model: Any, camera: str) -> None:
        import mujoco

        _opengl().make_current()
        model.vis.global_.offwidth = model.vis.global_.offheight = LARGEST
        model.vis.quality.shadowsize = 0
        self._model = model
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = model.camera(camera).id
        self._scene = mujoco.MjvScene(model, maxgeom=1000)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def render(self, data: Any, height: int, width: int) -> Array:
        """The scene as `data` has it, (height, width, 3) uint8."""
        import mujoco

        _opengl().make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)  # another view may have drawn last
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, data, mujoco.MjvOption(), None, self._camera, everything, self._scene)
        picture = np.empty((height, width, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, width, height)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(picture, None, viewport, self._context)
        return np.ascontiguousarray(picture[::-1])  # OpenGL counts rows from the bottom
