import re
import subprocess

import numpy as np
import pytest


def read_frames(video):
    command = [
        pytest.importorskip("imageio_ffmpeg").get_ffmpeg_exe(),
        "-i",
        "file:" + str(video.path),
        "-fps_mode",
        "passthrough",
    ]
    pictures = subprocess.run(
        [*command, "-f", "image2pipe", "-c:v", "ppm", "-"], capture_output=True, check=True
    ).stdout
    header = re.match(rb"P6\n(\d+) (\d+)\n255\n", pictures)
    shape = int(header[2]), int(header[1]), 3
    rows = np.frombuffer(pictures, np.uint8).reshape(-1, header.end() + np.prod(shape))
    return rows[:, header.end() :].reshape(-1, *shape).astype(int)
