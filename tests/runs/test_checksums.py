import jax
import numpy as np
import pytest
from etils import epath

from jaxrl.config import CheckpointConfig
from jaxrl.errors import UserError
from jaxrl.runs import checkpoints
from jaxrl.runs.checksums import MODULUS, checksums, part_checksum

ARRAY = np.random.default_rng(0).normal(size=(4, 64, 48)).astype(np.float32)


def test_a_checksum_is_the_same_on_any_mesh_and_from_any_parts(monkeypatch):
    monkeypatch.setattr("jaxrl.runs.checksums._MOST_BYTES_FROM_HOST", 1000)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(-1, 1), ("a", "b"))
    placed = [jax.device_put(ARRAY, jax.NamedSharding(mesh, spec)) for spec in (jax.P("a"), jax.P(None, None, "a"))]
    in_host_memory = jax.device_put(placed[0], placed[0].sharding.with_memory_kind("pinned_host"))
    parts = [int(part_checksum(ARRAY[:, start : start + 32], (0, start, 0), ARRAY.shape)) for start in (0, 32)]
    assert set(checksums([ARRAY, *placed, in_host_memory]).values()) == {sum(parts) % MODULUS}


def test_any_flipped_bit_and_any_swap_changes_it():
    changed = [ARRAY[::-1], ARRAY.swapaxes(1, 2).reshape(ARRAY.shape)]
    for bit in range(32):
        changed.append(ARRAY.copy())
        changed[-1].view(np.uint32)[1, 2, :2] ^= 1 << bit
    assert len(set(checksums([ARRAY, *changed]).values())) == 1 + len(changed)


def test_no_flipped_byte_in_a_checkpoints_arrays_gives_other_weights(tmp_path):
    saver = checkpoints.Saver(epath.Path(tmp_path), CheckpointConfig())
    weights = {"layers.w": jax.numpy.asarray(ARRAY)}
    saver.save(1, {"params": weights}, {})
    saver.wait()
    checkpoint = checkpoints.find(str(tmp_path))
    np.testing.assert_array_equal(checkpoints.read_params(checkpoint, weights)["layers.w"], ARRAY)

    file = max(tmp_path.glob("checkpoints/1/params/ocdbt.*/d/*"), key=lambda file: file.stat().st_size)
    whole, causes = file.read_bytes(), set()
    for place in (0, 3, 12, 20, 60, *range(500, len(whole) - 1000, len(whole) // 20)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        with pytest.raises(UserError, match="is damaged") as error:
            checkpoints.read_params(checkpoint, weights)
        causes.add(error.value.cause)
    assert causes == {"an array in params/ cannot be decoded", "layers.w in params/ does not match its checksum"}
