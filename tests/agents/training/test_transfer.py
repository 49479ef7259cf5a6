"""Distillation, and starting from another run."""

import json

import chex
import jax
import numpy as np
import pytest
from agent_toys import QUIET, SMALL, Matching, contents
from stored import STORED
from toys import KEY, looping

import fenv
from fenv_agents import PPO, SAC, Distillation, fit, load_policy
from fenv_agents.cli import main
from fenv_agents.settings import from_json
from fenv_agents.storage import runs

ENV = looping(Matching())


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    teacher = fenv.as_policy(lambda key, obs: {"gear": obs["sign"].astype(int), "throttle": 3 + obs["sign"][None]})
    agent = Distillation(8192, 16, 16, teacher=teacher, hidden_sizes=(16,), activation="tanh", learning_rate=2e-2)
    return fit(agent, ENV, tmp_path_factory.mktemp("student"), **QUIET).folder


@pytest.mark.slow
def test_a_student_learns_discrete_and_continuous_labels(student):
    for sign in (-1, 1):
        _, action = load_policy(student)((), KEY, Matching().observe(sign))
        assert (action["gear"], float(action["throttle"][0])) == (sign, pytest.approx(3 + sign, abs=0.05))


@pytest.mark.slow
def test_ppo_leaves_a_policy_with_no_critic_alone_until_it_has_one(student, tmp_path):
    before, ppo = contents(student), SMALL.replace(total_steps=2560)
    result = fit(ppo, ENV, tmp_path, init_from=student, **QUIET)
    chex.assert_trees_all_equal(result.policy.params, load_policy(student).params)
    obs = Matching().observe(1)
    assert float(ppo.value(result.state, obs)) != 0
    assert runs.read(tmp_path).metadata["init_from"] == {"run": str(student), "env_steps": 8192}
    assert result.policy.normalizers["sign"].count == 256 + 2560
    further = fit(ppo.replace(total_steps=7680), ENV, tmp_path, resume=True, **QUIET)
    assert further.policy.params["log_std"] < -1.6 and further.summary["eval_return_mean"] > 0.95
    assert contents(student) == before


@pytest.mark.slow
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
@pytest.mark.slow
def test_what_does_not_fit_is_refused_by_name(student, tmp_path, agent, env, message):
    with pytest.raises(ValueError, match=message):
        fit(agent, env, tmp_path / "new", init_from=student, **QUIET)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("changes", [{"normalize_rewards": True}, {"critic_hidden_sizes": (3,)}])
def test_another_kind_of_critic_is_refused_by_name(tmp_path, changes):
    ppo = PPO(**from_json(runs.read(STORED / "format-3").settings, {}) | changes)
    with pytest.raises(ValueError, match=f"{next(iter(changes))} was"):
        fit(ppo, "CartPole-v1", tmp_path, init_from=STORED / "format-3", **QUIET)


def test_a_teacher_that_cannot_read_the_observation_is_refused():
    agent = Distillation(teacher=load_policy(STORED / "format-1"))
    with pytest.raises(ValueError, match=r"reads one array of shape \(4,\).*Set teacher_keys"):
        jax.eval_shape(agent.train, fenv.make("CartPoleNoVel-v1"), KEY)


@pytest.mark.slow
def test_a_recurrent_teacher_labels_with_its_own_memory():
    teacher, env = load_policy(STORED / "format-2"), fenv.make("CartPole-v1")
    agent = Distillation(128, 4, teacher=teacher, hidden_sizes=(8,), activation="tanh", memory_size=4, learning_rate=0)
    state = jax.jit(Distillation.init)(agent, env, KEY)
    state, _ = jax.jit(Distillation.update)(agent, env, state.replace(actor=teacher.replace(roles=state.actor.roles)))
    np.testing.assert_allclose(*state.rollout.carry, atol=1e-5)  # the student is a copy, so both remember the same
    assert np.abs(state.rollout.carry[1]).max() > 0.1


@pytest.mark.slow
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
