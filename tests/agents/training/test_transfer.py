"""Distillation, and starting from another run."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_toys import QUIET, SMALL, Matching, contents, roles_of
from stored import STORED
from toys import KEY, looping

import fenv
from fenv.spaces import Box, Dict
from fenv_agents import PPO, SAC, Distillation, fit, load_policy
from fenv_agents.agent import without_envs
from fenv_agents.cli import main
from fenv_agents.networks.actions import ActionHead
from fenv_agents.networks.normalization import Normalizer
from fenv_agents.settings import from_json
from fenv_agents.storage import runs
from fenv_agents.storage.checkpoints import Checkpoint
from fenv_agents.storage.config import RunConfig
from fenv_agents.storage.transfer import Source, inherited_settings

pytestmark = pytest.mark.slow

ENV = looping(Matching())


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    teacher = fenv.as_policy(lambda key, obs: {"gear": obs["sign"].astype(int), "throttle": 3 + obs["sign"][None]})
    agent = Distillation(8192, 16, 16, teacher=teacher, hidden_sizes=(16,), activation="tanh", learning_rate=2e-2)
    return fit(agent, ENV, tmp_path_factory.mktemp("student"), **QUIET).folder


def test_a_student_learns_discrete_and_continuous_labels(student):
    for sign in (-1, 1):
        _, action = load_policy(student)((), KEY, Matching().observe(sign))
        assert (action["gear"], float(action["throttle"][0])) == (sign, pytest.approx(3 + sign, abs=0.05))


def test_ppo_leaves_a_policy_with_no_critic_alone_until_it_has_one(student, tmp_path):
    before, ppo = contents(student), SMALL.replace(total_steps=2560)
    result = fit(ppo, ENV, tmp_path, init_from=student, **QUIET)
    chex.assert_trees_all_equal(result.policy.params, load_policy(student).params)
    obs = Matching().observe(1)
    assert float(ppo.value(result.state, obs)) != 0
    assert runs.read(tmp_path).init_from.items() >= {"run": str(student), "env_steps": 8192}.items()
    assert result.policy.normalizers["sign"].count == 256 + 2560
    further = fit(ppo.replace(total_steps=7680), ENV, tmp_path, resume=True, **QUIET)
    assert further.policy.params["log_std"] < -1.6 and further.summary["eval_return_mean"] > 0.95
    assert contents(student) == before


def test_a_run_of_the_same_agent_gives_its_critic_too_and_its_statistics_can_move(tmp_path):
    ppo = SMALL.replace(total_steps=2560)
    source = fit(ppo, ENV, tmp_path / "a", **QUIET).state
    state = fit(
        ppo.replace(learning_rate=0), looping(Matching(10)), tmp_path / "b", init_from=tmp_path / "a", **QUIET
    ).state
    chex.assert_trees_all_equal((state.actor.params, state.critic), (source.actor.params, source.critic))
    assert (state.update_count, state.optimizer[1].count) == (10, 160)
    assert float(state.actor.normalizers["sign"].mean[0]) == pytest.approx(10 / 1.1, abs=0.1)


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (SMALL.replace(activation="relu"), ENV, "activation was tanh, and is relu"),
        (SMALL.replace(hidden_sizes=(8,)), ENV, r"hidden_sizes was \[16\], and is \[8\]"),
        (SMALL.replace(normalize_observations=False), ENV, "normalize_observations"),
        (SAC(), "Pendulum-v1", "action_space was Dict.*squash was None"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(student, tmp_path, agent, env, message):
    with pytest.raises(ValueError, match=message):
        fit(agent, env, tmp_path / "new", init_from=student, **QUIET)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("changes", [{"normalize_rewards": True}, {"critic_hidden_sizes": (3,)}])
def test_another_kind_of_critic_is_refused_by_name(tmp_path, changes):
    ppo = PPO(**from_json(runs.read(STORED / "format-3").settings, {}) | changes)
    with pytest.raises(ValueError, match=f"{next(iter(changes))} was"):
        fit(ppo, "CartPole-v1", tmp_path, init_from=STORED / "format-3", **QUIET)


class Showing(fenv.Env):
    """Random observations, one to an episode."""

    observed: fenv.spaces.Space = fenv.static()
    bound: float = fenv.static(default=1.0)
    observation_space = property(lambda self: self.observed)
    action_space = property(lambda self: Box(-self.bound, self.bound, (2,)))

    def reset(self, key):
        return key, fenv.TimeStep.of(self.observed.sample(key))

    def step(self, key, action):
        return key, fenv.TimeStep.of(self.observed.sample(key), 1.0, True)


def started_from(folder, agent, source_env, env):
    """The state of a source with arbitrary weights and statistics, and the first state of a run that starts from it."""
    rng = np.random.default_rng(0)

    def arbitrary(leaf):
        values = rng.uniform(0.1, 0.3, leaf.shape) * rng.choice([-1, 1], leaf.shape)
        return np.float32(values) if leaf.ndim and leaf.dtype == np.float32 else leaf

    def run_and_state(env):
        shapes = jax.eval_shape((resolved := agent.resolve(env := looping(env))).init, env, KEY)
        state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), without_envs(shapes))
        state = jax.tree.map(arbitrary, state)
        normalizers = {
            name: Normalizer.create(one.mean.shape, True).replace(mean=one.mean, variance=one.variance**2 + 1)
            for name, one in state.actor.normalizers.items()
        }
        actor = state.actor.replace(
            normalizers=normalizers, head=ActionHead.for_space(env.action_space, state.actor.head.continuous)
        )
        return RunConfig.of(resolved, env, shapes), state.replace(actor=actor)

    (source_run, trained), (run, fresh) = run_and_state(source_env), run_and_state(env)
    source = Source(folder, source_run, Checkpoint(folder / "1", runs.checkpoint_arrays(agent, trained)))
    source.check_fits(run)
    return trained, source.transferred(agent, fresh)


def vector(size):
    return Box(-1, 1, (size,))


def action_of(state, obs):
    return jax.jit(lambda actor, obs: actor(actor.init(), KEY, obs)[1])(state.actor, obs)


LITTLE = {"hidden_sizes": (4,), "num_envs": 2, "num_steps": 4, "total_steps": 8}
PICTURE = Box(0, 255, (16, 16, 1), np.uint8)


@pytest.mark.parametrize(("agent", "bound"), [(PPO(**LITTLE), 4.0), (PPO(**LITTLE), 0.9), (SAC(**LITTLE), 0.9)])
def test_a_policy_gives_the_same_action_in_other_bounds(tmp_path, agent, bound):
    before, after = started_from(tmp_path, agent, Showing(vector(2)), Showing(vector(2), bound))
    np.testing.assert_array_equal(action_of(after, jnp.ones(2)), action_of(before, jnp.ones(2)))
    assert after.actor.head.high.tolist() == pytest.approx([bound] * 2)


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (SAC(**LITTLE), Showing(vector(2), 4.0), "cannot act beyond.*ClipAction"),
        (PPO(**LITTLE), Showing(Box(np.float32([-1, -9, -1]), 1, (3,))), "begins with other bounds"),
        (PPO(**LITTLE), Showing(vector(1)), r"reads 'obs' of shape \(2,\), and this one 'obs' of shape \(1,\)"),
    ],
)
def test_a_policy_that_cannot_stay_the_same_is_refused(tmp_path, agent, env, message):
    with pytest.raises(ValueError, match=message):
        started_from(tmp_path, agent, Showing(vector(2)), env)


@pytest.mark.parametrize(
    ("agent", "former", "present"),
    [
        (PPO(**LITTLE), Dict(policy=vector(2), critic=vector(3)), Dict(policy=vector(2), critic=vector(5))),
        (SAC(**LITTLE), Dict(b=vector(2), d=vector(1)), Dict(a=vector(1), b=vector(4), d=vector(1))),
        (
            PPO(**LITTLE, memory_size=2, num_minibatches=1, share_encoder=True),
            Dict(b=vector(2), c=PICTURE),
            Dict(a=PICTURE, b=vector(3), c=PICTURE),
        ),
    ],
)
def test_new_inputs_change_neither_the_action_nor_the_value(tmp_path, agent, former, present):
    before, after = started_from(tmp_path, agent, Showing(former), Showing(present))
    obs = present.sample(KEY)
    former_obs = {name: obs[name][: part.shape[0]] for name, part in former.tree().items()}
    np.testing.assert_allclose(action_of(after, obs), action_of(before, former_obs), atol=1e-5)
    value = jax.jit(
        agent.value
        if isinstance(agent, PPO)
        else lambda state, obs: agent.q_values(state.replace(largest_return=5.0), obs, jnp.ones(2))
    )
    np.testing.assert_allclose(value(after, obs), value(before, former_obs), atol=1e-5)


def test_described_elements_must_stay_in_their_places():
    def run(*layout):
        space = vector(sum(size for _, size in layout))
        return runs.read(STORED / "format-3")._replace(
            observation_space=space, env_description={"observation": {"obs": layout}}
        )

    source = Source(STORED, run(("place", 2), ("speed", 2)), None)
    source.check_fits(run(("place", 2), ("speed", 2), ("goal", 1)))
    source.check_fits(run(("position", 2), ("speed", 2)))
    for moved in (run(("place", 2), ("goal", 1), ("speed", 2)), run(("speed", 2), ("place", 2))):
        with pytest.raises(ValueError, match=r"held \['place', 'speed'\]"):
            source.check_fits(moved)


def test_a_new_mask_is_obeyed_unasked():
    source = runs.read(STORED / "format-3")
    unmasked = source._replace(observation_space=Dict(x=vector(4)), policy=source.policy | {"actor_keys": ["x"]})
    masked = Dict(action_mask=Box(0, 1, (2,), bool), x=vector(4))
    settings = from_json(inherited_settings(source), {})
    roles = roles_of(PPO(**settings), masked, source.action_space)
    assert roles.mask == ("action_mask",)
    run = source._replace(observation_space=masked, policy=source.policy | roles.keys())
    Source(STORED, unmasked, None).check_fits(run)


def test_a_run_of_an_earlier_format_starts_one_whose_critic_sees_more(tmp_path):
    env = fenv.wrappers.TransformObservation(fenv.make("CartPole-v1"), lambda obs: {"policy": obs, "critic": obs[:3]})
    settings = {"learning_rate": 0.0, "total_steps": 64, "num_envs": 4, "num_steps": 16, "num_minibatches": 1}
    result = fit("ppo", env, tmp_path, init_from=STORED / "format-3", settings=settings, **QUIET)
    chex.assert_trees_all_equal(result.policy.params, load_policy(STORED / "format-3").params)
    assert (result.policy.roles.critic, result.policy.normalizers["policy"].assumed_unit) == (("critic",), 0)
    assert inherited_settings(runs.read(tmp_path))["critic_keys"] is None


def test_a_teacher_that_cannot_read_the_observation_is_refused():
    agent = Distillation(teacher=load_policy(STORED / "format-1"))
    with pytest.raises(ValueError, match=r"reads one array of shape \(4,\).*Set teacher_keys"):
        jax.eval_shape(agent.train, fenv.make("CartPoleNoVel-v1"), KEY)


def test_a_recurrent_teacher_labels_with_its_own_memory():
    teacher, env = load_policy(STORED / "format-2"), fenv.make("CartPole-v1")
    agent = Distillation(128, 4, teacher=teacher, hidden_sizes=(8,), activation="tanh", memory_size=4, learning_rate=0)
    state = jax.jit(Distillation.init)(agent, env, KEY)
    state, _ = jax.jit(Distillation.update)(agent, env, state.replace(actor=teacher.replace(roles=state.actor.roles)))
    np.testing.assert_allclose(*state.rollout.carry, atol=1e-5)  # the student is a copy, so both remember the same
    assert np.abs(state.rollout.carry[1]).max() > 0.1


def test_the_commands_distil_resume_and_fine_tune_a_student_with_a_memory(tmp_path, capsys):
    task = ["CartPoleNoVel-v1", "--env-option", "privileged=true", "--eval-episodes", "10"]
    flags = f"--agent distill --teacher {STORED / 'format-1'} --memory-size 16 --hidden-sizes 16 --learning-rate 1e-2"
    assert main(["train", *task, *flags.split(), "--total-steps", "30000", "--out", str(tmp_path / "a")]) == 0
    assert json.loads(capsys.readouterr().out)["eval_return_mean"] > 400
    assert main(["train", "--out", str(tmp_path / "a"), "--resume"]) == 0
    assert load_policy(tmp_path / "a").roles.actor == ("policy",)
    capsys.readouterr()
    assert (
        main(
            ["train", *task, "--init-from", str(tmp_path / "a"), "--total-steps", "4096", "--out", str(tmp_path / "b")]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["eval_return_mean"] > 400
