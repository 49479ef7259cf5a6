"""What counts as an edit of an env or an agent, and what does not. Nothing is trained here."""

import importlib.util
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import CounterSimulator, count_compilations

import fenv
from fenv_agents.storage import env_values, identity

CODE = '''
import flax.linen as nn
import jax, jax.numpy as jnp
import fenv
from fenv_agents import PPO

BONUS = 10.0

class Maze(fenv.Env):
    """Random actions never reach its goal."""

    speed: float = 0.5
    observation_space = fenv.spaces.Box(-1e4, 1e4, (1,))
    action_space = fenv.spaces.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), fenv.TimeStep.of(jnp.zeros(1))

    def step(self, place, action):
        place = place + self.speed * action
        arrived = place[0] > 1000
        return place, fenv.TimeStep.of(place, jnp.where(arrived, BONUS, 0), arrived)

    def render(self, place):
        return jnp.zeros((2, 2, 3), jnp.uint8)

class Encoder(nn.Module):
    width: int = 2

    @nn.compact
    def __call__(self, inputs):
        return nn.relu(nn.Dense(self.width)(inputs["obs"]))

class Anchored(PPO):
    """Its penalty is zero while the policy is the one that collected the batch."""

    def loss(self, model, batch):
        loss, terms = super().loss(model, batch)
        return loss + terms["approx_kl"], terms

env = fenv.wrappers.AutoReset(fenv.wrappers.TimeLimit(Maze(), 5000))
agent = Anchored(num_envs=2, num_steps=4, num_minibatches=1, hidden_sizes=(), actor_encoder=Encoder())
'''


def loaded(folder, *edits):
    code = CODE
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(code)
    spec = importlib.util.spec_from_file_location("mine", folder / "mine.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def of_env(env):
    return identity.Identity(*json.loads(json.dumps(identity.of_env(env))))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    module = loaded(tmp_path_factory.mktemp("original"))
    return of_env(module.env), identity.of_agent(module.agent, module.env)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("BONUS = 10.0", "BONUS = 9.0", "the env's reward"),
        ("arrived, BONUS, 0", "arrived, -BONUS, 0", "the env's reward"),
        ("> 1000", ">= 1000", "the env's ends"),
        ("0), arrived)", '0), arrived, info={"raw_reward": place[0]})', "the env's success or score"),
        ("self.speed * action", "self.speed * (1 - action)", "the env's dynamics"),
        ("speed: float = 0.5", "speed: float = 0.6", "Maze.speed"),
        ("Maze(), 5000", "Maze(), 4000", "TimeLimit.max_episode_steps"),
    ],
)
def test_an_edit_of_an_env_is_named_though_no_early_step_shows_it(original, tmp_path, old, new, named):
    with count_compilations() as compiled:
        edited = of_env(loaded(tmp_path, (old, new)).env)
    assert named in original[0].differences(edited)
    assert not compiled


@pytest.mark.parametrize(
    "edit",
    [('loss + terms["approx_kl"]', 'loss - terms["approx_kl"]'), ("nn.relu", "nn.tanh")],
    ids=["loss", "network"],
)
def test_an_edit_of_an_agent_is_noticed_even_beside_an_upgrade(original, tmp_path, edit):
    module = loaded(tmp_path, edit)
    edited = identity.of_agent(module.agent, module.env)
    assert list(original[1].differences(edited)) == ["the agent's update"]
    (named,) = original[1].differences(edited._replace(setup="a newer JAX"))
    assert named in ("the code of Anchored", "the code of Encoder")


def test_comments_docstrings_pictures_and_upgrades_are_no_edit(original, tmp_path):
    edits = [
        ("    def step(", "    # A remark.\n\n    def step("),
        ("Random actions", "Dice"),
        ("(2, 2, 3)", "(4, 4, 3)"),
    ]
    module = loaded(tmp_path / "moved", *edits, ("loss, terms = super()", "loss, terms = super( )"))
    for before, after in zip(original, (of_env(module.env), identity.of_agent(module.agent, module.env)), strict=True):
        assert not before.differences(after)
        assert not before.differences(
            after._replace(setup="a newer JAX", outputs=dict.fromkeys(after.outputs, "other"))
        )


def test_names_order_jit_and_logging_are_no_edit(original, tmp_path):
    edits = [("arrived", "is_there"), ("self.speed * action", "jax.jit(jnp.multiply)(action, self.speed)")]
    edits += [("0), is_there)", '0), is_there, info={"far": place[0] ** 2})')]
    assert not original[0].differences(of_env(loaded(tmp_path, *edits).env))


def test_another_process_finds_the_same(original, tmp_path):
    loaded(tmp_path)
    program = "import json, mine; from fenv_agents.storage.identity import *\n"
    program += "print(json.dumps([of_env(mine.env), of_agent(mine.agent, mine.env)]))"
    variables = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, check=True).stdout
    assert json.loads(printed) == json.loads(json.dumps(original))


@pytest.mark.parametrize("edit", [("SIGN = 1", "SIGN = -1"), ("w=0.1", "w=9.0"), ("min=", "max="), ("+x", "-x")])
def test_the_source_has_constants_defaults_keywords_and_static_methods(tmp_path, edit):
    members = """class Anchored(PPO):
    SIGN = 1

    @staticmethod
    def same(x):
        return +x

    def clipped(self, x, w=0.1):
        return jnp.clip(x, min=w)
"""
    sources = [
        identity.source_of([loaded(tmp_path / str(place), ("class Anchored(PPO):", text)).Anchored])
        for place, text in enumerate((members, members, members.replace(*edit)))
    ]
    assert sources[0] == sources[1] != sources[2]


@pytest.mark.parametrize("now", ["", "# A remark.", "x = 1"])
def test_a_function_whose_file_holds_something_else_has_no_source(tmp_path, now):
    (path := tmp_path / "script.py").write_text(now + "\n")
    exec(compile("def harder(env, row): return env", path, "exec"), names := {"__name__": "mine"})
    assert identity.source_of([names["harder"]]) == {"the code of harder": ""}


class Paid(CounterSimulator):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self.pay(), *rest


def test_a_simulator_is_known_by_its_first_steps_if_it_repeats_them(monkeypatch):
    def played(pay):
        with fenv.bridge.from_simulator(type("Paid", (Paid,), {"pay": staticmethod(pay)}), 2) as env:
            return of_env(env)

    steady = played(lambda: 1)
    assert not steady.differences(played(lambda: 1 + 1e-7))
    assert list(steady.differences(played(lambda: -1))) == ["the simulator's reward"]
    noisy = [played(np.random.default_rng(seed).random) for seed in range(2)]
    assert not noisy[0].differences(noisy[1])
    monkeypatch.setattr(identity, "_processors", lambda: ["another card"])
    assert not steady.differences(played(lambda: 1.01))


@pytest.mark.simulator("mujoco")
def test_a_robot_is_known_by_its_model_and_not_by_its_engine():
    from fenv.physics.tasks import arm

    xml = (arm.Path(arm.__file__).with_name("arm.xml")).read_text()

    def reaching(xml):
        return fenv.wrappers.AutoReset(arm.ArmReach(fenv.physics.MuJoCo.from_xml_string(xml, "mujoco")))

    before = of_env(env := reaching(xml))
    assert not before.differences(of_env(reaching(f"<!-- A remark. -->{xml}")))
    assert not before.differences(of_env(reaching(xml.replace('rgba="', 'rgba="0'))))
    assert identity.values_of(env.replace(engine="mjx")) == before.values
    assert "the env's MuJoCo model" in before.differences(of_env(reaching(xml.replace('timestep="', 'timestep="1'))))


class Nested(fenv.Env):
    weights: dict
    table: jax.Array
    shape: tuple = fenv.static()
    observation_space = action_space = reset = step = None


def test_stored_values_come_back_in_their_own_types():
    def nested(weight, shape):
        task = Nested({"up": weight, "limit": (np.float32(weight), jnp.inf * weight)}, jnp.full(3, weight), shape)
        return fenv.wrappers.TimeLimit(fenv.wrappers.TimeLimit(task, 7 * shape[0]), 9 * shape[0])

    stored = json.loads(json.dumps(env_values.as_stored(env_values.fields_of(wanted := nested(-2.0, (1, 2))))))
    restored = env_values.with_fields(nested(3.0, (4,)), stored)
    assert jax.tree.structure(restored) == jax.tree.structure(wanted)
    for one, other in zip(jax.tree.leaves(restored), jax.tree.leaves(wanted), strict=True):
        assert type(one) is type(other) and np.array_equal(one, other)
