"""The cheaper stand-ins for JAX's draws, shuffles and sines, each against a reference or a statistical test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

import fenv
from fenv import keys
from fenv.envs.fast_math import sin_cos, wrapped
from fenv_agents.networks.speedups import convolve, orthogonal_matrices, product, shuffles

KEY = jax.random.key(0)
UNLIKELY = 1e-4
WORDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for 13 rounds
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_thirteen_rounds_give_the_published_answers(counter, key, expected):
    assert tuple(map(int, keys.threefry(jnp.uint32(key), *jnp.uint32(counter)))) == expected


@given(st.tuples(WORDS, WORDS), st.tuples(WORDS, WORDS))
def test_twenty_rounds_are_jaxs_own_generator(counter, key):
    counter, key = jnp.uint32(counter), jnp.uint32(key)
    np.testing.assert_array_equal(keys.threefry(key, *counter, rounds=20), threefry_2x32(key, counter))


@pytest.mark.parametrize("seed", [0, 2**31 - 1])
def test_unrolled_keys_give_jaxs_own_numbers(seed):
    def draws(key):
        folded, parts = jax.random.fold_in(key, 7), jax.random.split(key, (2, 3))
        narrow = jax.random.bits(folded, (5,), jnp.uint8)
        return jax.random.key_data(parts), jax.random.normal(parts[1, 2], (3, 2)), narrow

    key = jax.random.key(seed)
    unrolled = keys.with_unrolled_keys(key)
    assert unrolled.dtype != key.dtype == keys.with_ordinary_keys(unrolled).dtype
    jax.tree.map(np.testing.assert_array_equal, jax.jit(draws)(unrolled), jax.jit(draws)(key))


def chained(count):
    def step(key, _):
        key, start = keys.split(key)
        return key, start

    return jax.lax.scan(step, KEY, length=count)[1]


def first_draws(many):
    return jax.vmap(lambda key: jax.random.bits(fenv.fast_key(key), (), jnp.uint32))(many)


STREAMS = {
    "one draw": lambda n: jax.random.bits(fenv.fast_key(KEY), (n,), jnp.uint32),
    "consecutive seeds": lambda n: first_draws(jax.vmap(jax.random.key)(jnp.arange(n))),
    "siblings": lambda n: first_draws(keys.split(KEY, n)),
    "folded": lambda n: first_draws(jax.vmap(jax.random.fold_in, (None, 0))(fenv.fast_key(KEY), jnp.arange(n))),
    "one env's episodes": lambda n: first_draws(chained(n)),
}


def least_likely(words):
    """The smallest p-value of: each byte's spread, and each byte against the same one of the next word."""
    octets = np.asarray(words).view(np.uint8).reshape(-1, 4)
    pairs = (octets[::2] >> 4) * 16 + (octets[1::2] >> 4), (octets[::2] & 15) * 16 + (octets[1::2] & 15)
    return min(stats.chisquare(np.bincount(column, minlength=256)).pvalue for t in (octets, *pairs) for column in t.T)


@pytest.mark.parametrize("stream", STREAMS)
def test_draws_are_uniform_and_independent(stream):
    assert least_likely(jax.jit(STREAMS[stream], static_argnums=0)(2**17)) > UNLIKELY


def test_that_check_notices_too_few_rounds():
    assert least_likely(keys.threefry(jnp.zeros(2, jnp.uint32), 1, jnp.arange(2**17, dtype=jnp.uint32), 5)[1]) < 1e-9


def test_splitting_folding_and_drawing_share_no_words():
    key, counts = fenv.fast_key(KEY), jnp.arange(100)
    folded = jax.vmap(jax.random.fold_in, (None, 0))(key, counts)
    uses = jax.random.key_data(jax.random.split(key, 100)), jax.random.key_data(folded), jax.random.bits(key, (100,))
    assert len(np.unique(np.concatenate([np.ravel(words) for words in uses]))) == 500


@pytest.mark.parametrize(
    "key", [KEY, jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")], ids=["typed", "raw", "rbg"]
)
def test_any_kind_of_key_works_and_splits_into_its_own_kind(key, x64):
    assert (keys.split(key, 3).dtype, keys.split(key, 3).shape) == (key.dtype, (3, *key.shape))
    assert stats.kstest(jax.random.normal(fenv.fast_key(key), (10_000,)), "norm").pvalue > UNLIKELY


@pytest.mark.parametrize("size", [1, 7, 64, 127, 448, 800, 32768])
def test_a_shuffle_holds_every_row_once(size):
    assert (np.sort(shuffles(KEY, 3, size)) == np.arange(size)[None]).all()


@pytest.mark.parametrize("size", [64, 120, 512])
def test_shuffles_are_as_even_as_true_ones(size):
    orders = np.asarray(shuffles(KEY, 20_000, size))
    for place in (0, 1, size // 2, size - 1):
        assert stats.chisquare(np.bincount(orders[:, place], minlength=size)).pvalue > UNLIKELY
    # Neighbours in the network's table, along a row or down a column, are what a weak mix would keep together.
    for apart in (1, 8, 12, 32):
        gaps = (orders[:, apart] - orders[:, 0]) % size
        assert stats.chisquare(np.bincount(gaps, minlength=size)[1:]).pvalue > UNLIKELY
    # A minibatch's share of the first half of the rows varies as it does when drawing without replacement.
    early = (orders[:, : size // 4] < size // 2).sum(axis=1)
    assert early.var() == pytest.approx(stats.hypergeom(size, size // 2, size // 4).var(), rel=0.05)


def test_initial_weights_are_orthogonal_and_favour_no_sign():
    shapes = [(3, 9), (9, 5), (5, 2)]
    drawn = jax.vmap(lambda key: orthogonal_matrices(key, shapes))(keys.split(KEY, 400))
    for matrices, shape in zip(drawn, shapes, strict=True):
        tall = matrices[0] if shape[0] >= shape[1] else matrices[0].T
        np.testing.assert_allclose(tall.T @ tall, np.eye(min(shape)), atol=1e-5)
        assert matrices.shape[1:] == shape
        assert np.abs(matrices.mean(axis=0)).max() < 0.1


@pytest.mark.parametrize("reach", [4, 10_000])
def test_sines_are_accurate_and_within_bounds(reach):
    angles = np.linspace(-reach, reach, 200_001, dtype=np.float32)
    exact = np.exp(1j * angles.astype(np.float64))
    np.testing.assert_allclose(sin_cos(angles), [exact.imag, exact.real], atol=5e-7, rtol=0)
    np.testing.assert_allclose(np.exp(1j * np.float64(wrapped(jnp.asarray(angles)))), exact, atol=5e-7)
    assert np.abs(sin_cos(angles)).max() <= 1


def test_sines_of_extreme_angles_stay_bounded_or_show_the_fault():
    assert np.abs(sin_cos(np.float32([1e9, -3e38]))).max() <= 1
    assert np.isnan(sin_cos(np.float32([np.nan, np.inf]))).all()


def test_sines_have_exact_derivatives_and_a_gpu_keeps_its_own():
    assert jax.grad(jax.grad(lambda angle: sin_cos(angle)[0]))(np.float32(1)) == pytest.approx(-np.sin(1), abs=1e-6)
    traced = jax.jit(sin_cos).trace(np.float32(1))
    assert ["sine" in traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda")] == [False, True]


def test_a_gpu_gets_none_of_the_detours_that_speed_up_gradients_on_a_cpu(monkeypatch):
    def lowered(backend, platform):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        gradient = jax.grad(lambda a, b: product(convolve(jnp.ones((8, 8, 3)), a, 2), b).sum(), (0, 1))
        traced = jax.jit(gradient).trace(jnp.ones((4, 4, 3, 8)), jnp.ones((8, 2)))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return "optimization_barrier" in text, text.count("stablehlo.convolution")

    assert [lowered("cpu", "cpu"), lowered("gpu", "cuda")] == [(True, 0), (False, 2)]


def test_large_layers_are_not_padded_to_each_others_size():
    program = jax.make_jaxpr(lambda key: orthogonal_matrices(key, [(100_000, 64), (64, 512), (512, 512)]))(KEY)
    assert max(value.aval.size for equation in program.eqns for value in equation.outvars) == 100_000 * 64
