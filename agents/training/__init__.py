"""`fit`: PPO's updates driven from Python, in chunks, on one device or several."""
