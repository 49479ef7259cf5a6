"""Gymnasium's spaces as fenv's."""

from typing import Any

from ..bridge import plain_spaces
from ..bridge.instances import notify
from ..spaces import Space, from_json


def observation_space(space: Any) -> Space:
    notices: list[str] = []
    plain = plain_spaces.of_observation(space, notices)
    notify(notices)
    return from_json(plain)


def action_space(space: Any) -> Space:
    return from_json(plain_spaces.of_action(space))


def info_space(example: dict[str, Any]) -> Any:
    return from_json(plain_spaces.like(example))
