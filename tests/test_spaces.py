import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import KEY, keys

from fenv.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, from_json

shapes = st.sampled_from([(), (1,), (2, 3)])
float_boxes = st.builds(Box, st.sampled_from([-np.inf, -3e38, -1.0]), st.sampled_from([-1.0, 2.0, np.inf]), shapes)
int_boxes = st.builds(
    Box,
    st.sampled_from([-np.inf, 0]),
    st.sampled_from([1, 100, np.inf]),
    shapes,
    st.sampled_from([np.uint8, np.int16, np.int32, bool]),
)
discretes = st.builds(Discrete, st.integers(1, 5), st.integers(-3, 3))
multi = st.builds(MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(-1, 1))
any_space = st.recursive(
    float_boxes | int_boxes | discretes | multi,
    lambda part: (
        st.builds(Dict, st.dictionaries(st.sampled_from("abc"), part)) | st.builds(Tuple, st.tuples(part, part))
    ),
    max_leaves=3,
)


def test_samples_are_contained_and_survive_casting():
    """One space has every kind of part, and a Box every pair of bounds, so that one program is compiled."""
    lows, highs = np.meshgrid([-np.inf, -3e38, -1], [-1, 2, np.inf])
    integers = [Box([[-np.inf], [0]], [1, 100, np.inf], dtype=dtype) for dtype in (np.uint8, np.int16, np.int32, bool)]
    choices = Tuple([Discrete(1), Discrete(5, -3), MultiDiscrete([1, 4, 2], 1)])
    space = Dict(wide=Box(lows, highs), scalar=Box(-1, 2), integers=Tuple(integers), choices=choices, none=Dict())

    def check(key):
        sample = space.sample(key)
        return space.contains(sample), sample, space.cast(sample)

    inside, samples, cast = jax.jit(jax.vmap(check))(keys(32))
    assert inside.all()
    chex.assert_trees_all_equal(samples, cast, strict=True)


@given(any_space)
def test_json_round_trip_is_strict_json(space):
    restored = from_json(json.loads(json.dumps(space.to_json(), allow_nan=False)))
    assert restored == space
    assert hash(restored) == hash(space)


def test_bounds_that_differ_by_element_round_trip():
    box = from_json(json.loads(json.dumps(Box([-np.inf, 0.1], [2, np.inf]).to_json())))
    np.testing.assert_array_equal([box.low, box.high], np.float32([[-np.inf, 0.1], [2, np.inf]]))


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Box(0, 1, (2,)), [0.5, 1.5]),
        (Box(0, 1, (2,)), [0.5]),
        (Box(-np.inf, np.inf, ()), np.nan),
        (Box(0, 255, (), np.uint8), 256),
        (Discrete(3), 3),
        (Discrete(3), 1.0),
        (Discrete(3, start=1), 0),
        (Discrete(3), "left"),
        (MultiDiscrete([2, 3]), [2, 2]),
        (Dict(a=Discrete(2)), {"b": 0}),
        (Dict(a=Dict(b=Discrete(2))), {"a": {"b": 2}}),
        (Tuple([Discrete(2)]), (0, 0)),
    ],
)
def test_values_outside(space, value):
    assert not jax.jit(lambda: space.contains(value))()


def test_a_64_bit_space_works_with_and_without_x64(x64):
    space = Box(0, np.inf, 3, np.int64)
    assert jax.jit(lambda: space.contains([1, 2, 3]) & (space.sample(KEY) >= 0).all())()


def test_sampling_reaches_both_ends():
    for space, values in [(Discrete(3, start=-1), {-1, 0, 1}), (Box(254, 255, (), np.uint8), {254, 255})]:
        assert set(jax.jit(jax.vmap(space.sample))(keys(64)).tolist()) == values


def test_flatten_sorts_keys_and_one_hots_choices():
    space = Dict(z=Box(0, 9, (2,)), a=Discrete(3, start=1), m=MultiDiscrete([2, 3]))
    flat = jax.jit(space.flatten)({"z": jnp.array([7.0, 8.0]), "a": 3, "m": jnp.array([1, 0])})
    assert flat.tolist() == [0, 0, 1, 0, 1, 1, 0, 0, 7, 8]


def test_nested_shape_and_dtype():
    space = Dict(arm=Dict(joint=Box(0, 1, (3,))), gear=Discrete(2))
    assert space.shape == {"arm": {"joint": (3,)}, "gear": ()}
    assert space.dtype == jax.tree.map(lambda leaf: leaf.dtype, jax.eval_shape(space.sample, KEY))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "low <= high"),
        (lambda: Discrete(0), "n is 0"),
        (lambda: MultiDiscrete([2, 0]), "at least 1"),
        (lambda: Dict(a=3), "must be a fenv space"),
        (lambda: Dict(a=Discrete(2)).cast({"a": [1, 1]}, "action"), r"action\['a'\] has shape \(2,\)"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize("keys", [(10, 2), (np.int64(1), np.int64(0)), ((0, 1), (1, 0)), ("10", "2")])
def test_dict_keys_survive_json(keys):
    space = Tuple([Dict({key: Discrete(size) for size, key in enumerate(keys, 2)})])
    loaded = from_json(json.loads(json.dumps(space.to_json(), sort_keys=True)))
    assert loaded == space
    assert [loaded[0][key].n for key in keys] == [2, 3]


def test_dict_keys_of_two_kinds_are_refused():
    with pytest.raises(TypeError, match=r"of one kind, but got \[0, 'a'\]"):
        Dict({0: Discrete(2), "a": Discrete(2)})
