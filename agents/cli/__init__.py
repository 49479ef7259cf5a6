"""The `fenv` command. This file chooses the subcommand, and imports nothing slow before it knows which."""

import argparse
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "Train an agent, evaluate it, and write a run folder.",
    "eval": "Score a run's policy, and print the result as JSON.",
    "record": "Record a video of a run's policy.",
    "play": "Watch, push and steer a run's MuJoCo robot live, in a browser.",
    "export": "Write a run's policy as ONNX, and print its inputs and outputs.",
    "sweep": "Search over settings, agents, envs and seeds, and rank the results.",
    "compare": "Draw curves and a table of scores over seeds, for runs and sweeps.",
    "list": "List the env ids, and the prefixes of simulators and suites.",
    "doctor": "Check versions, devices and memory settings, and play each installed simulator.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser("fenv", epilog="Start with: fenv train CartPole-v1. Each command has a --help.")
    choices = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        choices.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command

    from .dispatch import run

    return run(command, arguments[1:])
