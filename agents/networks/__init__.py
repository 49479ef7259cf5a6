"""From an observation to an action: all that a trained policy needs, and nothing of how it was trained."""
