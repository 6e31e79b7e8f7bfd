"""ctypes classes and integer constants, read from the C headers so that both sides agree."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

SOURCES = Path(__file__).resolve().parent.parent / "csrc"
HEADERS = ("common/constants.h", "common/structs.h", "cuda/lists.h")

_SCALARS: dict[str, Any] = {
    "float": ctypes.c_float,
    "int": ctypes.c_int32,
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
}
_STRUCT = re.compile(r"^struct (?:alignas\(\d+\) )?(\w+) \{(.*?)^\};", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?")
_CONSTANT = re.compile(r"^constexpr (?:int|u32) (\w+) = (\d+|0x\w+);", re.MULTILINE)


def _parse_structs(text: str) -> dict[str, Any]:
    structs: dict[str, Any] = {}
    for name, body in _STRUCT.findall(re.sub(r"//.*", "", text)):
        fields = []
        for declaration in body.split(";")[:-1]:
            match = _FIELD.fullmatch(declaration.strip())
            if match is None:
                raise ValueError(f"struct {name}: cannot read the field {declaration.strip()!r}")
            type_name, is_pointer, field, length = match.groups()
            kind = ctypes.c_uint64 if is_pointer else {**_SCALARS, **structs}[type_name]
            fields.append((field, kind * int(length) if length else kind))
        # Empty slots make a misspelt field an error.
        structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return structs


_TEXT = "".join((SOURCES / header).read_text(encoding="utf-8") for header in HEADERS)
STRUCTS = _parse_structs(_TEXT)
CONSTANTS = {name: int(value, 0) for name, value in _CONSTANT.findall(_TEXT)}
DTYPES = {name: np.dtype(kind) for name, kind in STRUCTS.items()}

# An instance of one of `STRUCTS`, whose fields a type checker cannot know.
Struct = Any


def struct(name: str, **fields: Any) -> Struct:
    """A tensor stands for its address and None for null. The caller keeps the tensors alive."""
    return STRUCTS[name](
        **{
            field: value.data_ptr() if isinstance(value, Tensor) else value
            for field, value in fields.items()
            if value is not None
        }
    )


def addresses(name: str, tensors: Iterable[Tensor | None]) -> Struct:
    """A struct of nothing but pointers, given in their order."""
    return STRUCTS[name](*[0 if x is None else x.data_ptr() for x in tensors])


def copy_of(original: Struct) -> Struct:
    return type(original).from_buffer_copy(original)


def allocate(name: str, count: int, device: torch.device, *, zero: bool = False) -> Tensor:
    """Room for `count` structs, as bytes [count, size]."""
    make = torch.zeros if zero else torch.empty
    return make(count, DTYPES[name].itemsize, dtype=torch.uint8, device=device)


def upload(records: np.ndarray, destination: Tensor) -> None:
    """Copy structs into the start of what `allocate` returned."""
    source = torch.from_numpy(records.reshape(-1).view(np.uint8))
    destination.view(-1)[: len(source)].copy_(source, non_blocking=True)


def download(name: str, source: Tensor) -> Struct:
    """One struct. Waits for the device."""
    return STRUCTS[name].from_buffer_copy(source.cpu().numpy())
