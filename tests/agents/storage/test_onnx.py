"""The translation of JAX functions to ONNX, against JAX under onnxruntime."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from toys import KEY

pytestmark = pytest.mark.simulator("onnxruntime")

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((6, 4), np.float32)


def translated(function, *examples):
    from fenv_agents.storage.onnx import to_onnx

    outputs = [f"y{index}" for index in range(len(jax.eval_shape(function, *examples)))]
    return to_onnx(function, {f"x{index}": example for index, example in enumerate(examples)}, outputs)


def assert_agrees(function, *batches):
    """On the batch, and on its first example alone."""
    import onnx
    import onnxruntime

    def flat(*arrays):
        return jax.tree.leaves(function(*arrays))

    with jax.numpy_rank_promotion("allow"):
        model, expected = translated(flat, *(batch[0] for batch in batches)), jax.jit(jax.vmap(flat))(*batches)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for rows in (slice(None), slice(1)):
        actual = session.run(None, {f"x{index}": batch[rows] for index, batch in enumerate(batches)})
        for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            wanted = np.asarray(wanted)[rows]
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"output {index}"
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=f"output {index}")


def activations(x, i):
    names = """
        relu relu6 leaky_relu elu celu selu gelu glu silu mish sigmoid log_sigmoid softplus soft_sign squareplus
        sparse_plus hard_tanh hard_sigmoid hard_silu softmax log_softmax standardize logsumexp
    """
    return [getattr(jax.nn, name)(3 * x) for name in names.split()], jax.nn.gelu(x, approximate=False)


def floats(x, i):
    anywhere = (
        "abs negative sign floor ceil trunc round exp exp2 expm1 square cbrt sin cos arctan sinh cosh arcsinh sinc"
    )
    inside, above = "tan arcsin arccos arctanh log1p", "log log2 log10 sqrt arccosh reciprocal"
    return (
        [getattr(jnp, name)(x) for name in anywhere.split()],
        [getattr(jnp, name)(0.9 * jnp.tanh(x)) for name in inside.split()],
        [getattr(jnp, name)(1.1 + x * x) for name in above.split()],
        [f(x, x[0, 0]) for f in (jnp.arctan2, jnp.hypot, jnp.logaddexp, jnp.mod, jnp.floor_divide, jnp.minimum)],
        (x**3, x**-2, x**0, jnp.abs(x) ** x, lax.erf(x), lax.clamp(-0.5, x, 0.5), jnp.polyval(WEIGHTS[0], x)),
        (
            lax.erf_inv(0.9 * jnp.tanh(x)),
            lax.lgamma(x),
            lax.lgamma(9 * x * x),
            lax.digamma(x * x),
            lax.digamma(i - 0.4),
        ),
        (lax.round(i / 2), jnp.round(i / 2), jnp.arctan2(i, i[0]), jnp.isfinite(1 / i), jnp.nan_to_num(i / i)),
    )


def integers(x, i):
    small, flags = i.astype(jnp.uint8), i > 0
    return (
        (
            i // 3,
            i % 3,
            lax.div(i, i[::-1]),
            lax.rem(i, i[::-1]),
            i**2,
            i & 5,
            i | 2,
            i ^ i[0],
            ~i,
            (3 * x).astype(int),
        ),
        (i << 2, i >> 1, lax.shift_right_logical(i, 3), small * 100, small >> 1, small / 255, small.max(), ~small),
        (flags & flags[0], flags ^ (i != 1), jnp.where(i < 3, flags, ~flags), flags.all(), flags.any(), flags.sum()),
        (lax.bitcast_convert_type(x, jnp.int32) % 999, lax.bitcast_convert_type(i * 2**28 + 2**27 + 5, jnp.float32)),
        (jnp.copysign(x, x[::-1]), jnp.signbit(-x), lax.bitcast_convert_type(1 / i.astype(jnp.float32), jnp.uint32)),
        (lax.select_n(jnp.abs(i) % 3, i, -i, 2 * i), jnp.argmax(flags), x.astype(jnp.float16), i @ i),
        lax.reduce_window(i, np.int32(-(2**31)), lax.max, (3,), (1,), "SAME"),
    )


def shapes(x, i):
    return (
        (x.T, x[1:, ::2], x[::-1], x[:0], x[None, 0], jnp.roll(x, 2, 1), lax.reshape(x, (24,), (1, 0)), jnp.ones(2)),
        (jnp.split(x, [0, 1, 3]), jnp.unstack(x, axis=1), jnp.stack([x, WEIGHTS.T], 1), jnp.append(x[:0], i)),
        (jnp.tile(x, (2, 1, 3)), jnp.repeat(x, 2, 0), jnp.broadcast_to(i[:, None], (2, 5, 3)), jnp.tril(x), x),
        [jnp.pad(x, ((1, 0), (2, 3)), mode) for mode in ("constant", "edge", "reflect", "wrap")],
        (lax.pad(x, x[0, 0], [(-1, 2, 1), (0, -2, 0)]), jax.image.resize(x, (6, 3), "bilinear"), jnp.diff(x)),
        (lax.rev(x[0, 0], ()), jnp.pad(i.astype(jnp.bfloat16), 1).astype(jnp.float32), jnp.pad(i > 0, 1)),
    )


def reductions(x, i):
    return (
        [f(x, axis) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.std, jnp.argmax, jnp.argmin) for axis in (0, 1)],
        [f(x, 1, reverse) for f in (lax.cumsum, lax.cumprod, lax.cummax) for reverse in (False, True)],
        lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (1,)),
        [
            lax.linalg.triangular_solve(
                WEIGHTS[:3, :3] + 4 * np.eye(3, dtype=np.float32), x.ravel()[:9].reshape(3, 3), **options
            )
            for options in ({"left_side": True}, {"lower": True}, {"left_side": True, "transpose_a": True})
        ],
        (lax.cummin(i), lax.cumlogsumexp(x), x.sum(()), jnp.linalg.norm(x), jnp.median(x), lax.approx_min_k(x, 2)),
        (jnp.sort(x, 0), jnp.argsort(i // 3), jnp.lexsort((x[0, :5], i // 3)), lax.top_k(x, 2), lax.top_k(i // 3, 3)),
    )


def products(x, i):
    return (
        (x @ WEIGHTS, x[0] @ WEIGHTS, WEIGHTS @ x, WEIGHTS @ x[:, 0], x @ x.T, x[0] @ x[1], jnp.outer(x[0], i)),
        (jnp.einsum("ab,ba->a", x, WEIGHTS), jnp.einsum("ba,ab->b", WEIGHTS, x), jnp.einsum("ab,ac->cab", x, x)),
        (jnp.cross(x[0, :3], x[1, :3]), jnp.convolve(x[0], WEIGHTS[0])),
    )


def indexing(x, i):
    """`i` has repeats, and runs past both ends."""
    table = jnp.asarray(WEIGHTS)
    return (
        (x[i], x[:, i], x[i, i[::-1]], x[i[0]], table[i], x[:, np.array([2, 0, 2])], jnp.take(table, i, axis=1)),
        (jnp.take_along_axis(x, i[:4, None], 1), jax.vmap(lambda row, j: row[j])(x, i[:4]), jax.nn.one_hot(i, 4)),
        (lax.dynamic_slice(x, i[:2], (2, 3)), lax.dynamic_update_slice(x, x[:2, :3], i[:2]), jnp.diagonal(x)),
        (x.at[1].set(0), x.at[i[0], 2:4].set(7), x.at[i].add(1), x.at[:, i].max(x[:, :5]), table.at[i].min(x[0, 0])),
        (x.at[i].multiply(2), x.at[i].subtract(x[0]), x.at[i].add(1, mode="clip"), jnp.bincount(i, length=4)),
        (jnp.searchsorted(np.sort(WEIGHTS[0]), x), jnp.interp(x, np.arange(4.0) - 2, WEIGHTS[1])),
    )


def complex_numbers(x, i):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    weights = WEIGHTS[:, :3] + 1j * WEIGHTS[:, 1:]
    rotated = lax.complex(x[:, ::2], x[:, 1::2]) * jnp.exp(1j * i[:3])
    recurrent = lax.associative_scan(combine, (rotated, x @ weights))[1]
    scanned = lax.scan(lambda total, row: (total * weights[0] + row, total), weights[1], rotated)[1]
    results = rotated, recurrent, scanned, jnp.where(i[0] > 0, rotated.conj() / weights[0], 1), rotated.sum()
    return [(z.real, z.imag, jnp.abs(z)) for z in results]


def control_flow(x, i):
    def halved_until_small(row):
        return lax.while_loop(lambda c: jnp.abs(c[0]).max() > 0.1, lambda c: (c[0] / 2, c[1] + i[0]), (row, 0))

    def step(carry, inputs):
        return jnp.tanh(carry * inputs[0] + inputs[1].sum() * x[0, 0]), (carry.sum(), inputs[1])

    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, gradient: (gradient,))
    jax.debug.callback(lambda _: None, x)
    jnp.linalg.qr(x)  # its result is not used
    return (
        [lax.scan(step, jnp.ones(6), (x, WEIGHTS.T), reverse=reverse) for reverse in (False, True)],
        (lax.cond(i[0] > 0, jnp.sin, jnp.zeros_like, x), lax.switch(i[1], [jnp.sin, jnp.cos, jnp.abs], x)),
        (halved_until_small(x[0]), lax.map(halved_until_small, x), lax.fori_loop(0, 3, lambda t, y: y + x[t], x[3])),
        lax.fori_loop(0, i[0], lambda t, y: y + halved_until_small(x[t])[0], jnp.zeros(6)),
        (jax.checkpoint(jnp.sin)(x), doubled(x), lax.stop_gradient(x), jax.grad(lambda x: jnp.sum(x * jnp.sin(x)))(x)),
        jax.random.categorical(KEY, x),
    )


@pytest.mark.parametrize(
    "function", [activations, floats, integers, shapes, reductions, products, indexing, complex_numbers, control_flow]
)
def test_a_function_gives_what_jax_gives(function):
    rng = np.random.default_rng(1)
    assert_agrees(function, rng.standard_normal((7, 4, 6), np.float32), rng.integers(-7, 8, (7, 5), np.int32))


class Vision(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = nn.GroupNorm(2)(nn.Conv(4, (3, 2), strides=(2, 1))(image))
        return (
            nn.Conv(4, (2, 2), kernel_dilation=2, feature_group_count=2, padding="CIRCULAR")(x),
            nn.Conv(2, (2, 2), padding=((-1, 2), (0, -1)))(x),
            nn.Conv(2, (3,), padding="CAUSAL")(x),  # each row is an image
            nn.ConvTranspose(2, (3, 3), strides=(2, 2))(x),
            nn.max_pool(x, (3, 3), (2, 2), "SAME"),
            nn.avg_pool(x, (2, 3), (1, 2), "SAME", count_include_pad=False),
            nn.pooling.min_pool(x, (2, 2)),
            nn.PReLU()(nn.InstanceNorm()(x[None])),
        )


class Sequences(nn.Module):
    @nn.compact
    def __call__(self, image):
        tokens = image[..., 0].argmax(1)
        x = nn.LayerNorm()(nn.Embed(7, 8)(tokens) + nn.DenseGeneral(8, axis=(1, 2))(image))
        x = nn.RMSNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(tokens)))
        heads = x.reshape(-1, 2, 4)
        return (
            jax.nn.dot_product_attention(heads, heads, heads, is_causal=True),
            nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(3)), nn.RNN(nn.GRUCell(3)))(x),
            nn.RNN(nn.LSTMCell(3))(x[None], seq_lengths=tokens[:1] + 1, return_carry=True),
            nn.Dropout(0.5, deterministic=True)(nn.remat(nn.Dense)(2)(x)),
        )


@pytest.mark.parametrize("module", [Vision(), Sequences()], ids=["vision", "sequences"])
def test_flaxs_layers_give_what_jax_gives(module):
    rng = np.random.default_rng(2)
    images = rng.standard_normal((3, 8, 7, 3), np.float32)
    with jax.numpy_rank_promotion("allow"):
        shapes = jax.eval_shape(module.init, KEY, images[0])
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes)
    assert_agrees(lambda image: module.apply(params, image), images)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jnp.linalg.cholesky(jnp.outer(x, x)), "primitive 'cholesky'"),
        (lambda x: jax.pure_callback(np.sin, x, x), "primitive 'pure_callback'"),
        (lambda x: jnp.sin(x * 1j).real, "primitive 'sin' on complex64"),
        (lambda x: x * 1j, "complex64 in its results"),
        (lambda x: jnp.convolve(x, x), "conv_general_dilated with a kernel that depends on the observation"),
        (lambda x: x.at[np.array([0])].apply(jnp.sin), "scatter with a function"),
    ],
)
def test_what_has_no_translation_is_refused_by_name(function, named):
    with pytest.raises(ValueError, match=named):
        translated(lambda x: [function(x)], np.ones(3, np.float32))


def test_a_dense_layer_is_two_nodes_and_an_unrolled_loop_stores_its_weights_once():
    def layer(x, _=None):
        return [x @ WEIGHTS[:4] + WEIGHTS[4], None]

    once = translated(lambda x: layer(x)[:1], WEIGHTS[0]).graph
    assert [node.op_type for node in once.node] == ["MatMul", "Add", "Identity"]
    assert len(translated(lambda x: lax.scan(layer, x, length=9)[:1], WEIGHTS[0]).graph.initializer) == 2
