"""A replay buffer travels in pieces and is checked, and what is deleted takes no space."""

import os
import resource
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fenv.wrappers.episodes import AutoResetState, Start
from fenv_agents.storage import checkpoints


def with_buffer(**leaves):
    return {"state": {"weights": jnp.ones(3), "buffer": leaves}}


def save(folder, env_steps, tree, **options):
    checkpoints.save(folder, env_steps, checkpoints.to_arrays(tree), **options)


@pytest.mark.parametrize("shape", [(7,), (101,), (3, 11), (2, 5, 4), (2, 3, 31)])
def test_a_buffer_of_any_shape_comes_back_from_its_pieces(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(checkpoints, "_PIECE_BYTES", 50)
    values = np.random.default_rng(0).random(shape, np.float32)
    save(tmp_path, 1, tree := with_buffer(rows=jnp.asarray(values), flags=jnp.asarray(values > 0.5)))
    np.testing.assert_array_equal(np.load(tmp_path / "1" / "state.buffer.rows.npy"), values)
    jax.tree.map(
        np.testing.assert_array_equal, checkpoints.newest(tmp_path).read("state", tree["state"]), tree["state"]
    )


def test_the_host_never_holds_a_whole_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_PIECE_BYTES", 2**18)
    arrays = checkpoints.to_arrays(with_buffer(rows=jnp.ones((2, 2**11, 2**10))))
    assert isinstance(arrays["state.buffer.rows"], jax.Array)  # on a CPU, a whole NumPy view would go unmeasured
    checkpoints.save(tmp_path, 1, arrays)
    tracemalloc.start()
    try:
        checkpoints.save(tmp_path, 2, arrays)
        assert tracemalloc.get_traced_memory()[1] < arrays["state.buffer.rows"].nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_cached_start_is_not_stored_and_comes_back_stale(tmp_path):
    start = Start({"key": (key := jax.random.key(1))}, jnp.ones(2), jnp.ones(2, jnp.uint32))
    save(tmp_path, 1, tree := {"state": AutoResetState(jnp.ones(2), key, start)})
    assert set((checkpoint := checkpoints.newest(tmp_path)).arrays) == {"state.inner", "state.key"}
    assert checkpoint.read("state", tree["state"]).next_start.source.tolist() == [0, 0]


def flip_a_bit(folder):
    content = bytearray((file := folder / "state.buffer.rows.npy").read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def delete_the_buffer(folder):
    for file in folder.glob("*.npy"):
        file.unlink()


@pytest.mark.parametrize(("damage", "message"), [(flip_a_bit, "has changed"), (delete_the_buffer, "is missing")])
def test_a_damaged_buffer_is_passed_over_but_the_policy_beside_it_is_not(tmp_path, damage, message):
    for env_steps in (1, 2):
        save(tmp_path, env_steps, with_buffer(rows=jnp.arange(9.0)))
    damage(tmp_path / "2")
    with pytest.warns(UserWarning, match=f"rows.npy {message}"):
        assert checkpoints.newest(tmp_path).env_steps == 1
    assert checkpoints.newest(tmp_path, with_buffer=False).env_steps == 2


def test_a_dropped_checkpoint_is_emptied_first_but_its_links_are_not(tmp_path):
    save(folder := tmp_path / "checkpoints", 1, with_buffer(rows=jnp.ones(99), shared=jnp.ones(99)))
    os.link(folder / "1" / "state.buffer.shared.npy", tmp_path / "backup.npy")
    (outside := tmp_path / "notes.txt").write_text("mine")
    (folder / "1" / "notes.txt").symlink_to(outside)
    with (folder / "1" / "state.buffer.rows.npy").open("rb") as trashed:  # it outlives deletion, as on Google Drive
        save(folder, 2, with_buffer(rows=jnp.ones(99)), keep=1)
        assert trashed.read() == b""
    assert [path.name for path in folder.iterdir()] == ["2"]
    assert (np.load(tmp_path / "backup.npy").sum(), outside.read_text()) == (99, "mine")


def test_a_refused_write_is_one_short_error_and_can_be_tried_again(tmp_path, caplog):
    arrays = {"weights": np.random.default_rng(0).random(2**18)}
    checkpoints.save(tmp_path, 1, arrays)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))  # Orbax meets this as it does a full disk
    try:
        with pytest.raises(OSError, match=r"Cannot write \S+ \(File too large\)\. Earlier") as caught:
            checkpoints.save(tmp_path, 2, arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.__cause__ is None
    assert not [record for record in caplog.records if record.exc_info]
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    checkpoints.save(tmp_path, 2, arrays)
    assert checkpoints.newest(tmp_path).env_steps == 2


def test_scalars_come_back_and_the_only_checkpoint_stays_until_the_next_can_be_read(tmp_path, monkeypatch):
    checkpoints.save(tmp_path, 1, {"unit": np.float32(1)}, keep=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="checksum differs"):
        patch.setattr(checkpoints, "_checksum", lambda arrays, sums=[1, 2]: sums.pop())
        checkpoints.save(tmp_path, 2, {"unit": np.float32(2)}, keep=1)
    assert checkpoints.newest(tmp_path).arrays == {"unit": 1}
