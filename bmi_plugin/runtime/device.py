"""Selects the device, the precision and the thread count."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypedDict

import joblib
import numpy as np
import psutil
import threadpoolctl
import torch
from torch import Tensor

from bmi_plugin.errors import BmiError, suggest_alternatives

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the parameter numbers of glibc's `mallopt`
_TRIM_THRESHOLD_BYTES, _MMAP_THRESHOLD_BYTES = 2**31 - 1, 2**28
ALLOCATOR_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(_MMAP_THRESHOLD_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(_TRIM_THRESHOLD_BYTES),
}
"""The environment variables that have the effect of `_configure_allocator` in a subprocess."""
_BYTES_PER_TOKEN = 2**19  # sufficient for a model of T5-base's size, and attention over 512 tokens


class DeviceDescription(TypedDict):
    device: str
    precision: str
    name: str
    threads: int


class Hardware(NamedTuple):
    """A PyTorch device type and a key of `PRECISIONS`, with the batch sizes that suit them."""

    device: str
    precision: str

    @property
    def batch_tokens(self) -> int:
        """The token count of one forward pass. A CPU is fastest while the activations fit in its cache."""
        return 1536 if self.device == "cpu" else min(2**17, max(2**12, self.memory_bytes // _BYTES_PER_TOKEN))

    @property
    def batch_rows(self) -> int:
        """The number of beam hypotheses in one decoding step."""
        return 6144 if self.device == "cpu" else self.batch_tokens

    @property
    def memory_bytes(self) -> int:
        """The total memory of the device, in bytes."""
        if self.device == "cuda":
            return torch.cuda.get_device_properties().total_memory
        return psutil.virtual_memory().total

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether to avoid data-dependent tensor shapes, each of which synchronizes the host with the device."""
        return self.device == "cuda"

    def autocast(self) -> torch.autocast:
        """Return a context in which matrix products use `precision`. Weights and softmaxes remain in float32."""
        return torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bfloat16")

    def describe_device(self) -> DeviceDescription:
        """Return the fields, with the model name of the device and the thread count."""
        cpu_name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = torch.cuda.get_device_name() if self.device == "cuda" else cpu_name
        return {"device": self.device, "precision": self.precision, "name": name, "threads": torch.get_num_threads()}


def detect_hardware() -> Hardware:
    """Return the fastest device and precision, and configure the thread count and the allocator.

    BMI_BENCH_DEVICE and BMI_BENCH_PRECISION override the selection. An unavailable value raises `BmiError`.
    """
    get_thread_count()
    _configure_allocator()
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    devices = [device for device, is_available in availability.items() if is_available]
    device = _read_environment_choice("BMI_BENCH_DEVICE", devices[0], devices)
    default_precision = "bfloat16" if _has_bfloat16(device) else "float32"
    return Hardware(device, _read_environment_choice("BMI_BENCH_PRECISION", default_precision, list(PRECISIONS)))


@cache
def get_thread_count() -> int:
    """Limit the thread pools to the container's CPU quota, and return their size.

    By default, the libraries start a thread for each core of the host, and are then throttled.
    """
    if (cpu_quota := joblib.cpu_count()) < torch.get_num_threads():
        torch.set_num_threads(cpu_quota)
        threadpoolctl.threadpool_limits(cpu_quota)
        os.environ["OMP_NUM_THREADS"] = str(cpu_quota)  # for libraries that are loaded later
    return torch.get_num_threads()


@cache
def _configure_allocator() -> None:
    """Stop glibc from unmapping each large tensor that is freed: the page faults cost more than the computation."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def to_device(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Copy `array` to `device` without waiting for the device's queued kernels."""
    tensor = torch.from_numpy(array)
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch inside the block, and restore the caller's random state after it."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else None):  # not every GPU
        torch.manual_seed(seed)
        yield


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run PyTorch's CPU kernels on one thread inside the block."""
    get_thread_count()  # otherwise a first call inside the block would cache a count of 1
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _has_bfloat16(device: str) -> bool:
    # Emulated bfloat16 is several times slower than float32.
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _read_environment_choice(variable: str, default: str, choices: list[str]) -> str:
    value = (os.environ.get(variable) or default).lower()
    if value not in choices:
        raise BmiError(f"{variable}={value} is not available on this machine.{suggest_alternatives(value, choices)}")
    return value
