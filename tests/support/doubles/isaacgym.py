"""A double of the closed Isaac Gym, which has one rule that matters here."""

import sys

if "torch" in sys.modules:
    raise ImportError("torch was imported before isaacgym")
