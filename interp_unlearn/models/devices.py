"""Validate a device and a dtype, and explain an out-of-memory error."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from interp_unlearn.errors import InputError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """Return the supported dtype that `dtype` names."""
    name = str(dtype).removeprefix("torch.").lower()
    if name not in DTYPES:
        raise InputError(f"Unknown `dtype` {name!r}. Choose from {', '.join(DTYPES)}.")
    return DTYPES[name]


def select_device(device: str | torch.device | None, n_devices: int = 1) -> torch.device:
    """Return the device to load on: by default CUDA, if it is available. Raise `InputError` if it does not exist."""
    gpu_count = torch.cuda.device_count()
    if n_devices < 1 or n_devices > max(gpu_count, 1):
        raise InputError(f"`n_devices` is {n_devices}, which needs that many CUDA GPUs; this machine has {gpu_count}.")
    try:
        selected = torch.device(device or ("cuda" if gpu_count else "cpu"))
    except RuntimeError:
        raise InputError(f"Unknown `device` {device!r}. Try cpu, cuda or cuda:1.") from None
    if selected.type == "cuda" and (selected.index or 0) >= gpu_count:
        raise InputError(f"There is no device {device}: this machine has {gpu_count} CUDA GPUs. Use cpu.")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if selected.type not in ("cpu", "cuda", accelerator and accelerator.type):
        raise InputError(f"This machine has no {selected.type} device. Use cpu.")
    if n_devices > 1 and selected != torch.device("cuda"):
        raise InputError(f"`n_devices` selects the first {n_devices} GPUs. Omit `device`.")
    return selected


@contextmanager
def translate_oom_error(hint: str = "Try `dtype` bfloat16, or more `n_devices`.") -> Iterator[None]:
    """Turn an out-of-memory error into an `InputError` with `hint`, for work that has no batch to shrink."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(f"The GPU is out of memory. {hint}") from None
