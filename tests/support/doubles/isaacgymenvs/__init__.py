"""A double of IsaacGymEnvs 1.5.1, with the calls, buffers and order of events of its `VecTask`.

Each env observes its physics steps so far and a number drawn at its reset, and pays 1 a step. An action
above 0.5 ends the episode. The tasks differ as the real ones do, in when they reset.
"""

import hydra
import isaacgym  # noqa: F401
import torch


def make(
    seed, task, num_envs, sim_device, rl_device, graphics_device_id=-1, headless=False, force_render=True, cfg=None
):
    assert headless and not force_render
    assert (cfg.task.sim.pipeline == "cpu") == (sim_device == "cpu")
    return globals()[cfg.task.name](cfg.task.env)


class VecTask:
    device, dt, control_freq_inv, num_acts, num_agents = "cpu", 0.01, 2, 1, 1

    def __init__(self, cfg):
        self.num_envs, self.max_episode_length, self.clip_obs = cfg.numEnvs, cfg.episodeLength, cfg.clipObservations
        self.physics, self.obs_buf, self.states_buf = torch.zeros(3, self.num_envs, 2).unbind()
        self.rew_buf = torch.zeros(self.num_envs)
        self.reset_buf = torch.ones(self.num_envs, dtype=torch.long)
        self.progress_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.obs_dict, self.extras, self.dr_randomizations = {}, {}, {}

    def zero_actions(self):
        return torch.zeros(self.num_envs, 1)

    def reset(self):
        self.obs_dict["obs"] = self.obs_buf.clamp(-self.clip_obs, self.clip_obs)
        self.obs_dict["states"] = self.states_buf.clamp(-self.clip_obs, self.clip_obs)
        return self.obs_dict

    def step(self, actions):
        self.pre_physics_step()
        self.fails = actions[:, 0] > 0.5
        self.physics[:, 0] += 1
        self.progress_buf += 1
        self.post_physics_step()
        self.extras["time_outs"] = self.at_limit() & (self.reset_buf != 0)
        return VecTask.reset(self), self.rew_buf, self.reset_buf, self.extras

    def at_limit(self):
        return self.progress_buf >= self.max_episode_length - 1

    def reset_flagged(self):
        if len(ids := self.reset_buf.nonzero().flatten()):
            self.reset_idx(ids)

    def reset_idx(self, env_ids):
        assert self.reset_buf[env_ids].all(), "domain randomisation would skip these envs"
        self.physics[env_ids, 0], self.physics[env_ids, 1] = 0, torch.rand(len(env_ids))
        self.progress_buf[env_ids] = 0
        self.reset_buf[env_ids] = 0

    def compute_observations(self):
        assert hasattr(self, "fails"), "real tasks observe their last action"
        self.obs_buf[:], self.states_buf[:] = self.physics, -self.physics

    def pre_physics_step(self):
        pass

    def post_physics_step(self):
        self.compute_observations()
        self.rew_buf[:] = 1
        self.reset_buf[:] = torch.where(self.fails | self.at_limit(), 1, self.reset_buf)


class AfterPhysics(VecTask):
    """Like Cartpole and Ant."""

    def post_physics_step(self):
        self.reset_flagged()
        super().post_physics_step()


class BeforePhysics(VecTask):
    """Like Ingenuity and the hand tasks: what `reset_idx` writes is lost unless the step hands it to the physics."""

    simulated = None

    def pre_physics_step(self):
        ids = self.reset_buf.nonzero().flatten()
        if len(ids):
            self.reset_idx(ids, ids)
        if self.simulated is not None:
            self.simulated[ids] = self.physics[ids]
            self.physics[:] = self.simulated

    def post_physics_step(self):
        self.simulated = self.physics.clone()
        super().post_physics_step()

    def reset_idx(self, env_ids, goal_env_ids):
        super().reset_idx(env_ids)


class SameStep(VecTask):
    """Like AnymalTerrain, whose flags are bool, and whose reset leaves them set."""

    def post_physics_step(self):
        self.reset_buf = self.fails | self.at_limit()
        self.rew_buf = torch.ones(self.num_envs)
        self.reset_flagged()
        self.compute_observations()

    def reset_idx(self, env_ids):
        super().reset_idx(env_ids)
        self.reset_buf[env_ids] = 1


class Terrain(SameStep):
    """Like AnymalTerrain: it has a curriculum, takes unclipped actions, and logs when it resets."""

    def step(self, actions):
        self.extras["push"] = actions[:, 0]
        return super().step(actions)

    def reset_idx(self, env_ids):
        self.extras["episode"] = {"length": self.physics[env_ids, 0].mean(), "note": "text"}
        super().reset_idx(env_ids)


class FactoryTaskPick(BeforePhysics):
    """Like the Factory and IndustReal tasks: it composes another config as it starts, and logs on its last step."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.max_episode_length = hydra.compose(config_name="task/FactoryBase.yaml").task.episodeLength

    def post_physics_step(self):
        super().post_physics_step()
        if self.at_limit()[0]:
            self.extras["successes"] = torch.tensor(0.5)


class Dextreme(AfterPhysics):
    """Its `reset` takes a step."""

    def reset(self):
        return self.step(self.zero_actions())[0]
