"""Try every id that the suites list: load it, and trace reset and step without compiling them.

python scripts/try-suites.py [PREFIX or ID ...]

Exits with 1 if an id fails for any reason but a download that it names.
"""

import argparse
import collections
import contextlib
import sys
import tempfile

import jax

import fenv

SUITES = ["gymnax/", "jumanji/", "brax/", "playground/", "mujoco/"]


def trace(env):
    """A scan refuses a state whose types change, and a cond refuses such a timestep."""

    def play(key):
        state, first = env.reset(key)
        _, steps = jax.lax.scan(lambda state, _: env.step(state, env.action_space.sample(key)), state, length=1)
        return jax.lax.cond(first.done, lambda: first, lambda: jax.tree.map(lambda leaf: leaf[0], steps))

    jax.eval_shape(play, jax.random.key(0))


def outcome_of(env_id):
    try:
        trace(fenv.make(env_id))
    except Exception as error:
        needs_download = isinstance(error, FileNotFoundError) and "fenv downloads nothing" in str(error)
        return "needs a download" if needs_download else "fails", f"{type(error).__name__}: {error}"
    return "loads", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SUITES, metavar="PREFIX or ID")
    counts = collections.Counter()
    for name in parser.parse_args().names:
        for env_id in fenv.registered(name) if name.endswith("/") else [name]:
            outcome, reason = outcome_of(env_id)
            counts[outcome] += 1
            print(f"{env_id:48}{outcome:18}{reason}".rstrip(), flush=True)
            jax.clear_caches()
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.items()))
    sys.exit(bool(counts["fails"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # where MuJoCo leaves its log
        main()
