"""A double of SAPIEN's GPU system, so that the real ManiSkill takes its `physx_cuda` branch. It needs `CudaDouble`.

Each sub-scene has real CPU physics and a real renderer of its own. The batched buffers reach them only through the
`gpu_apply_*` and `gpu_fetch_*` calls, as on a GPU, so a write that is never applied is lost here too.
"""

import functools
import types

import numpy as np
import torch

from fenv.simulators.vulkan import import_sapien

sapien = import_sapien()
physx, render = sapien.physx, sapien.render
_CPU_DEVICE, _SCENE, _RENDER_SYSTEM = sapien.Device, sapien.Scene, render.RenderSystem
_JOINT_BUFFERS = ("qpos", "qvel", "qacc", "qf", "target_qpos", "target_qvel")


class Buffer:
    """Memory that is seen as `array` from the physics, and as a tensor on the GPU from ManiSkill."""

    def __init__(self, array):
        self.array = array

    def torch(self):
        tensor = torch.from_numpy(self.array)
        tensor.on_gpu = True
        return tensor


def zeros(*shape):
    return Buffer(np.zeros(shape, np.float32))


class GpuSystem:
    def __init__(self, indices, device):
        self.systems, self._indices, self._offsets = [], indices, {}

    @property
    def timestep(self):
        return self.systems[0].timestep

    @timestep.setter
    def timestep(self, seconds):
        for system in self.systems:
            system.timestep = seconds

    def set_scene_offset(self, scene, offset):
        self._offsets[scene.id] = offset

    def get_scene_offset(self, scene):
        return self._offsets[scene.id]

    def gpu_init(self):
        self._actors = [body for system in self.systems for body in system.rigid_dynamic_components]
        self._links = [link for system in self.systems for link in system.articulation_link_components]
        self._robots = [link.articulation for link in self._links if link.is_root]
        for group in (self._actors + self._links, self._robots):
            self._indices.update({member: index for index, member in enumerate(group)})
        self.cuda_rigid_body_data = zeros(len(self._actors) + len(self._links), 13)
        max_dof = max((robot.dof for robot in self._robots), default=0)
        for name in _JOINT_BUFFERS:
            setattr(self, f"cuda_articulation_{name}", zeros(len(self._robots), max_dof))
        self._fetch_bodies(self._actors + self._links)

    def step(self):
        for system in self.systems:
            system.step()

    def _rows(self, bodies):
        return [(body, self.cuda_rigid_body_data.array[self._indices[body]]) for body in bodies]

    def _joint_rows(self, name):
        rows = getattr(self, f"cuda_articulation_{name}").array
        return [(robot, row[: robot.dof]) for robot, row in zip(self._robots, rows, strict=True)]

    def _fetch_bodies(self, bodies):
        for body, row in self._rows(bodies):
            pose = body.entity_pose
            row[:] = np.concatenate([pose.p, pose.q, body.linear_velocity, body.angular_velocity])

    def _apply_joints(self, name):
        for robot, row in self._joint_rows(name):
            setattr(robot, name, row)

    def _fetch_joints(self, name):
        for robot, row in self._joint_rows(name):
            row[:] = getattr(robot, name)

    def _apply_targets(self, name, setter):
        for robot, row in self._joint_rows(name):
            for joint, target in zip(robot.active_joints, row.tolist(), strict=True):
                getattr(joint, setter)(target)

    def _fetch_targets(self, name, getter):
        for robot, row in self._joint_rows(name):
            row[:] = [getattr(joint, getter)()[0] for joint in robot.active_joints]

    def gpu_apply_rigid_dynamic_data(self):
        for body, row in self._rows(self._actors):
            body.entity.pose = sapien.Pose(row[:3], row[3:7])
            if not body.kinematic:
                body.linear_velocity, body.angular_velocity = row[7:10], row[10:]

    def gpu_apply_articulation_root_pose(self):
        for root, row in self._rows(robot.root for robot in self._robots):
            root.articulation.root_pose = sapien.Pose(row[:3], row[3:7])

    def gpu_apply_articulation_root_velocity(self):
        for root, row in self._rows(robot.root for robot in self._robots):
            root.articulation.root_linear_velocity, root.articulation.root_angular_velocity = row[7:10], row[10:]

    def gpu_fetch_rigid_dynamic_data(self):
        self._fetch_bodies(self._actors)

    def gpu_fetch_articulation_link_pose(self):
        self._fetch_bodies(self._links)

    def gpu_fetch_articulation_link_velocity(self):
        """They came with the poses."""

    def gpu_update_articulation_kinematics(self):
        """CPU PhysX moves the links as soon as a joint is set."""

    _bind = functools.partialmethod
    gpu_apply_articulation_qpos = _bind(_apply_joints, "qpos")
    gpu_apply_articulation_qvel = _bind(_apply_joints, "qvel")
    gpu_apply_articulation_qf = _bind(_apply_joints, "qf")
    gpu_apply_articulation_target_position = _bind(_apply_targets, "target_qpos", "set_drive_target")
    gpu_apply_articulation_target_velocity = _bind(_apply_targets, "target_qvel", "set_drive_velocity_target")
    gpu_fetch_articulation_qpos = _bind(_fetch_joints, "qpos")
    gpu_fetch_articulation_qvel = _bind(_fetch_joints, "qvel")
    gpu_fetch_articulation_qacc = _bind(_fetch_joints, "qacc")
    gpu_fetch_articulation_target_qpos = _bind(_fetch_targets, "target_qpos", "get_drive_target")
    gpu_fetch_articulation_target_qvel = _bind(_fetch_targets, "target_qvel", "get_drive_velocity_target")

    def gpu_create_contact_pair_impulse_query(self, pairs):
        return types.SimpleNamespace(pairs=pairs, cuda_impulses=zeros(len(pairs), 3))

    def gpu_create_contact_body_impulse_query(self, bodies):
        return self.gpu_create_contact_pair_impulse_query([(body, None) for body in bodies])

    def gpu_query_contact_pair_impulses(self, query):
        contacts = [contact for system in self.systems for contact in system.get_contacts()]
        for (body, other), impulse in zip(query.pairs, query.cuda_impulses.array, strict=True):
            impulse[:] = 0
            for contact in contacts:
                if body in contact.bodies and (other is None or other in contact.bodies):
                    sign = 1 if body is contact.bodies[0] else -1
                    impulse += sign * sum(point.impulse for point in contact.points)

    gpu_query_contact_body_impulses = gpu_query_contact_pair_impulses


class SubScene(_SCENE):
    """Shows ManiSkill the batch's system, and has a CPU system behind it."""

    def __init__(self, systems):
        self._shown, *others = systems
        own = self._shown
        if isinstance(own, GpuSystem):
            self._shown.systems.append(own := physx.PhysxCpuSystem())
        super().__init__([own, *others])

    @property
    def physx_system(self):
        return self._shown


class RenderSystemGroup:
    def __init__(self, scenes, systems):
        self._scenes = [scenes[system] for system in systems]

    def set_cuda_poses(self, poses):
        """The renderers read the poses from the CPU physics."""

    def update_render(self):
        for scene in self._scenes:
            scene.update_render()

    def create_camera_group(self, cameras, textures):
        return types.SimpleNamespace(
            take_picture=lambda: [camera.take_picture() for camera in cameras],
            get_picture_cuda=lambda name: Buffer(np.stack([camera.get_picture(name) for camera in cameras])),
        )


class Gpu(types.SimpleNamespace):
    cuda_id = 0

    def is_cpu(self):
        return False

    def is_cuda(self):
        return True

    def can_render(self):
        return self.has_vulkan


def install(monkeypatch, has_vulkan=True):
    """With `has_vulkan=False`, the GPU computes but cannot draw, as in a container without the graphics libraries."""
    import mani_skill.envs  # noqa: F401  # its annotations name the real classes

    indices, scenes = {}, {}

    def device(name):
        return Gpu(has_vulkan=has_vulkan) if name.startswith("cuda") else _CPU_DEVICE(name)

    def render_system(device):
        assert device.is_cpu() or device.can_render(), "failed to find a rendering device"
        return _RENDER_SYSTEM(_CPU_DEVICE("cpu"))

    def scene(systems):
        made = SubScene(systems)
        scenes.update(dict.fromkeys(systems[1:], made))
        return made

    system = type("PhysxGpuSystem", (GpuSystem,), {"__init__": functools.partialmethod(GpuSystem.__init__, indices)})
    index = property(lambda body: indices.get(body, -1))  # ManiSkill also asks bodies on the CPU
    for owner, name, value in [
        (sapien, "Device", device),
        (sapien, "Scene", scene),
        (physx, "enable_gpu", lambda: None),
        (physx, "PhysxGpuSystem", system),
        (physx.PhysxRigidDynamicComponent, "gpu_pose_index", index),
        (physx.PhysxArticulationLinkComponent, "gpu_pose_index", index),
        (physx.PhysxArticulation, "gpu_index", index),
        (render, "RenderSystem", render_system),
        (render, "RenderSystemGroup", functools.partial(RenderSystemGroup, scenes)),
    ]:
        monkeypatch.setattr(owner, name, value)
