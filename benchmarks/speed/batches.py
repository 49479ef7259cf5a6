"""What every JAX library shares, so that none is run differently."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec


def spread(function, axis=0):
    """`function(shared, rows)`, with the rows divided among the CPU devices if there are several."""
    if jax.default_backend() != "cpu" or jax.device_count() == 1:
        return function
    mesh, rows = Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec(*[None] * axis, "rows")
    return jax.shard_map(function, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False)


def repeated(function, *arguments, steps):
    program = jax.jit(function)
    jax.block_until_ready(arguments)

    def run():
        jax.block_until_ready(program(*arguments))
        return steps

    def program_bytes():
        sizes = program.lower(*arguments).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    run.program_bytes = program_bytes
    return run


def over_seeds(train, agent, seeds, steps):
    """`train(agent, key)`, for one seed or under vmap."""
    if seeds == 1:
        return repeated(train, agent, jax.random.key(0), steps=steps)
    keys = jax.random.split(jax.random.key(0), seeds)
    return repeated(spread(jax.vmap(train, (None, 0))), agent, keys, steps=seeds * steps)


def stepping(reset, step, physics, draw_actions, num_envs, num_steps):
    """Scan over actions that were drawn beforehand. Every output is added up, so that none can be left out.

    `reset(physics, key)` gives a state, and `step(physics, state, action)` the next and a tuple of outputs.
    """

    def play(physics, inputs):
        def advance(carry, action):
            state, outputs = jax.vmap(step, (None, 0, 0))(physics, carry[0], action)
            return (state, jax.tree.map(jnp.add, carry[1], outputs)), None

        state, actions = jax.vmap(reset, (None, 0))(physics, inputs[0][0]), inputs[1]
        first = jax.tree.map(lambda leaf: leaf[0], actions)
        shapes = jax.eval_shape(jax.vmap(step, (None, 0, 0)), physics, state, first)[1]
        sums = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.promote_types(leaf.dtype, jnp.int32)), shapes)
        return jax.tree.map(lambda leaf: leaf[None], jax.lax.scan(advance, (state, sums), actions)[0][1])

    keys = jax.random.split(jax.random.key(0), (1 + num_steps, num_envs))
    inputs = keys[:1], jax.jit(jax.vmap(jax.vmap(draw_actions)))(keys[1:])
    return repeated(spread(play, axis=1), physics, inputs, steps=num_envs * num_steps)
