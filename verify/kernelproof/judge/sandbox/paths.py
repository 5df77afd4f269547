"""The files that a confined process may use. It gets the system and Python, and nothing of the user's."""

import contextlib
import importlib.util
import itertools
import os
import shutil
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

# Not the whole of /usr, /opt or /etc, where containers keep projects and secrets.
SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys"),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "local")),
    *(f"/etc/{name}" for name in ("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release")),
    *(f"/etc/{name}" for name in ("passwd", "group", "nsswitch.conf", "debian_version", "mime.types")),
    # Not the whole of /proc, which shows every process's command line, and so a run's seed.
    *(f"/proc/{name}" for name in ("self", "cpuinfo", "meminfo", "stat", "version", "filesystems", "devices")),
    *(f"/proc/{name}" for name in ("modules", "driver", "sys/vm", "sys/kernel/osrelease")),
)
PYTHON_PARTS = ("bin", "lib", "lib64", "include", "share", "pyvenv.cfg")
HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
MODULE_SUFFIXES = (".py", ".so")
MOST_NAMESPACES = 200  # under one folder of the path, which may be a whole disk


def _toolchains() -> Iterator[Path]:
    yield from (
        Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH", "TRITON_PTXAS_PATH") if name in os.environ
    )
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    for folder in filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield from Path(folder).glob("*.so*")


def _python() -> Iterator[Path]:
    """A virtual environment may have been made in a project's own folder, so only its parts count."""
    yield from (Path(prefix, part) for prefix in {sys.prefix, sys.base_prefix} for part in PYTHON_PARTS)
    if Path(sys.base_prefix, "conda-meta").is_dir():  # which keeps its compilers in further folders
        yield Path(sys.base_prefix)
    yield from map(Path, site.getsitepackages())


def import_folders() -> list[Path]:
    return [Path(entry) for entry in sys.path if os.path.isabs(entry) and os.path.isdir(entry)]


def _modules_under(folder: Path) -> Iterator[Path]:
    """The nearest first. A folder with no `__init__.py` can be imported too, but only its modules count."""
    namespaces = [folder]
    for namespace in itertools.islice(namespaces, MOST_NAMESPACES):
        with contextlib.suppress(OSError):
            for child in namespace.iterdir():
                if not child.name.partition(".")[0].isidentifier():
                    continue
                if child.suffix in MODULE_SUFFIXES or os.path.isfile(child / "__init__.py"):
                    yield child
                elif child.name.isidentifier() and child.is_dir() and not child.is_symlink():
                    namespaces.append(child)


def _importable(folder: Path) -> Iterable[Path]:
    """A folder on PYTHONPATH may be a project or a home, of which only the modules and packages count."""
    has_installations = any(folder.glob("*.dist-info"))
    return [folder] if has_installations else _modules_under(folder)


def _named_module(name: str) -> Iterator[Path]:
    """Finds what the folders on the path do not show: an editable install, or a very deep namespace."""
    with contextlib.suppress(ImportError, ValueError):
        if not (spec := importlib.util.find_spec(name)):
            return
        if spec.origin and spec.has_location:
            yield Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        else:
            for folder in spec.submodule_search_locations or ():
                yield from Path(folder).rglob("*.py")


def readable_paths(imported_packages: Iterable[str]) -> list[Path]:
    """`imported_packages` are the top-level names that the solution's sources import."""
    paths = [*map(Path, SYSTEM), *_toolchains(), *_python()]
    paths += [Path(entry) for entry in sys.path if os.path.isfile(entry)]  # zipped packages
    paths += [path for folder in import_folders() for path in _importable(folder)]
    return paths + [path for name in imported_packages for path in _named_module(name)]


def device_paths(uses_gpu: bool) -> list[Path]:
    """CUDA names its threads through /proc, and fails with error 304 if it cannot."""
    gpus = [*Path("/dev").glob("nvidia*"), Path("/dev/dxg"), Path("/proc/self/task")] if uses_gpu else []
    return [*map(Path, HARMLESS_DEVICES), *gpus]
