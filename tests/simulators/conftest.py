import shutil

import pytest

from fenv.simulators import vulkan


@pytest.fixture(scope="module")
def one_renderer():
    """SAPIEN drops its renderer with the last scene, and a new one takes half a core-minute to its first picture.

    Only the software driver is that slow. With a GPU none is kept, since a process draws on one device at a time.
    """
    yield None if shutil.which("nvidia-smi") else vulkan.import_sapien().render.RenderSystem("cpu")
