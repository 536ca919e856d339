"""Block FP8 and MXFP4 matrices, read as bfloat16: each value times its scale in float32, rounded once."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.tensors import FLOATS, Tensor

# The safetensors types that each may be stored as.
FP8 = ("F8_E4M3",)
MXFP4 = ("I8", "U8", "F4")
SCALES = (*FLOATS, "F8_E8M0", "U8")

_BYTES = np.arange(256, dtype=np.uint8)
_NIBBLES = np.outer([1, -1], [0.0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).reshape(-1)
# The values in each byte. MXFP4 has two, the low nibble first.
_FP8_VALUES = _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32)[:, None]
_MXFP4_VALUES = np.stack([_NIBBLES[_BYTES & 15], _NIBBLES[_BYTES >> 4]], axis=1)
_POWERS = _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)  # 2^(byte - 127)


def check_quantisation(config: Mapping[str, object]) -> None:
    """Refuses a `config.json` whose weights are quantised in a way that is not read."""
    read_fp8_block(config)


def read_fp8_block(config: Mapping[str, object]) -> tuple[int, int]:
    """The rows and columns that share a scale, from a model's `config.json`. Refuses any other quantisation."""
    found = _text_config(config).get("quantization_config") or config.get("quantization_config")
    found = found or {"quant_method": "fp8"}
    if not isinstance(found, dict):
        raise UserError(f"Unsupported quantisation: quantization_config is {found!r}.")
    found = {"expert_dtype": config.get("expert_dtype"), "weight_block_size": (128, 128)} | found
    known = {
        "quant_method": ("fp8", "mxfp4"),
        "fmt": ("e4m3", None),
        "scale_fmt": ("ue8m0", "float", None),
        "expert_dtype": ("fp4", "fp8", None),
    }
    for key, values in known.items():
        if found.get(key) not in values:
            supported = ", ".join(filter(None, values))
            raise UserError(f"Unsupported quantisation: {key} is {found.get(key)!r}. Supported: {supported}.")
    match found["weight_block_size"]:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
        case other:
            raise UserError(f"Unsupported quantisation: weight_block_size is {other!r}, not two sizes.")


def unquantised(config: Mapping[str, object]) -> dict[str, object]:
    """The `config.json` of the same model with plain weights."""
    plain = {key: value for key, value in config.items() if key not in ("quantization_config", "expert_dtype")}
    if text := _text_config(config):
        plain["text_config"] = unquantised(text)
    return plain


def _text_config(config: Mapping[str, object]) -> Mapping[str, object]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else {}


class QuantisedTensor(NamedTuple):
    """A quantised matrix with its scales. It has a `shape` and is `read` as a plain `Tensor` is."""

    codes: Tensor
    scales: Tensor
    fp8_block: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.codes.shape[1] * self._values_by_byte.shape[1]

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(self.shape, self._block, strict=True))

    def read(self, part: tuple[slice, ...]) -> np.ndarray:
        """Dequantises `part`. It must have explicit bounds, which may cut through blocks and bytes."""
        rows, columns = part
        per_byte = self._values_by_byte.shape[1]
        codes = self.codes.read((rows, slice(columns.start // per_byte, -(-columns.stop // per_byte))))
        values = self._values_by_byte.take(codes, axis=0).reshape(len(codes), -1)
        values = values[:, columns.start % per_byte :][:, : columns.stop - columns.start]
        block_height, block_width = self._block
        top = rows.start // block_height
        scales = self.scales.read((slice(top, -(-rows.stop // block_height)),))
        scales = scales[np.arange(rows.start, rows.stop) // block_height - top]
        scales = scales.astype(np.float32) if self.scales.type in FLOATS else _POWERS[scales]
        values *= scales.take(np.arange(columns.start, columns.stop) // block_width, axis=1)
        return values.astype(ml_dtypes.bfloat16)

    @property
    def _values_by_byte(self) -> np.ndarray:
        return _FP8_VALUES if self.codes.type in FP8 else _MXFP4_VALUES

    @property
    def _block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return self.fp8_block if self.codes.type in FP8 else (1, 32)
