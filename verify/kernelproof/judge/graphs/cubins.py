"""Keeps the machine code that this process loads, since the driver cannot give it back. CUPTI reports each load."""

import ctypes
import functools
import io
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import cast

import torch
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from kernelproof.errors import InputError
from kernelproof.judge import driver

DRIVER_API, RESOURCE = 1, 3  # CUPTI's domains
MODULE_LOADED = 6
API_EXIT = 1
# The driver's functions, by CUPTI's numbers for them.
LOADS_A_MODULE = 18, 19, 20, 21  # cuModuleLoad, and its forms for data, for data with options and for a fat binary
LOADS_A_LIBRARY = 678, 679  # cuLibraryLoadData and cuLibraryLoadFromFile
SETS_A_CACHE_CONFIG = 86, 688  # cuFuncSetCacheConfig and cuKernelSetCacheConfig
CALLBACK = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)
VARIABLE_SECTIONS = ".nv.global", ".nv.global.init", ".nv.constant3"


class ModuleData(ctypes.Structure):
    _fields_ = [("id", c_uint32), ("size", c_size_t), ("cubin", c_void_p)]


class ResourceData(ctypes.Structure):
    _fields_ = [("context", c_void_p), ("stream", c_void_p), ("module", POINTER(ModuleData))]


class Arguments(ctypes.Structure):
    """The first two of a call. A function that loads gives its handle through the first."""

    _fields_ = [("first", c_void_p), ("second", c_int)]


class CallData(ctypes.Structure):
    _fields_ = [("site", c_int), ("name", c_char_p), ("arguments", POINTER(Arguments)), ("status", POINTER(c_int))]


@functools.cache
def variables_in(image: bytes) -> list[str]:
    """The names of a cubin's `__device__` and `__constant__` variables."""
    cubin = ELFFile(io.BytesIO(image))
    sections = {cubin.get_section_index(name) for name in VARIABLE_SECTIONS} - {None}
    symbols = cast(SymbolTableSection, cubin.get_section_by_name(".symtab")).iter_symbols() if sections else ()
    return [symbol.name for symbol in symbols if symbol["st_shndx"] in sections and symbol["st_size"]]


class Cubins:
    """Make it before this process has loaded any kernel."""

    def __init__(self) -> None:
        self.images: list[bytes] = []
        self.numbers: dict[int, int] = {}  # of the image, by its module's handle
        self.cache_configs: dict[int, int] = {}  # by the function's handle. The driver cannot give these back either.
        self.handlers: dict[tuple[int, int], Callable[[Arguments], None]] = {
            **{(DRIVER_API, call): self._note_module for call in LOADS_A_MODULE},
            **{(DRIVER_API, call): self._note_library for call in LOADS_A_LIBRARY},
            **{(DRIVER_API, call): self._note_cache_config for call in SETS_A_CACHE_CONFIG},
        }
        self.callback, subscriber = CALLBACK(self._on_event), c_void_p()
        cupti = ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")  # which torch has loaded
        if status := cupti.cuptiSubscribe(ctypes.byref(subscriber), self.callback, None):
            raise InputError(f"CUPTI failed with error {status}; the judge needs it, so run it under no profiler")
        for domain, event in [(RESOURCE, MODULE_LOADED), *self.handlers]:
            cupti.cuptiEnableCallback(1, subscriber, domain, event)

    def _on_event(self, _: int, domain: int, event: int, data: int) -> None:
        if domain == RESOURCE:
            module = ResourceData.from_address(data).module.contents
            self.images.append(ctypes.string_at(module.cubin, module.size))
        elif (call := CallData.from_address(data)).site == API_EXIT and not call.status.contents.value:
            self.handlers[domain, event](call.arguments.contents)

    def _note_module(self, arguments: Arguments) -> None:
        self.numbers[c_void_p.from_address(arguments.first).value or 0] = len(self.images) - 1

    def _note_library(self, arguments: Arguments) -> None:
        """The driver would load it at some later call, and nothing would then say whose image that was."""
        before = len(self.images)
        status, module = driver.bindings().cuLibraryGetModule(c_void_p.from_address(arguments.first).value)
        if not status and len(self.images) > before:
            self.numbers[int(module)] = len(self.images) - 1

    def _note_cache_config(self, arguments: Arguments) -> None:
        self.cache_configs[arguments.first] = arguments.second
