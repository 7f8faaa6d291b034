"""The decorators for all compiled code: it releases the GIL, and has a disk cache that cannot go stale."""

import contextlib
import functools
import hashlib
import pickle
import re
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from knnkit.kernels.compiler import KernelCompiler
from knnkit.utils.progress import print_notice

type ArgumentTypes = tuple[numba.types.Type, ...]
# Numba converts between NumPy and Python scalars, which a type checker would reject.
type Compiled = Callable[..., Any]

_PACKAGE_PARENT = Path(__file__).parents[2]
_IMPORT_PATTERN = re.compile(rb"\nfrom (knnkit[\w.]+) import")  # A literal prefix scans faster than "^".
_CHECKSUM_BYTES = 4


def kernel(function: Callable | None = None, *, reorder_sums: bool = False) -> Compiled:
    """Compile a function that Python or other compiled code calls.

    A kernel cannot allocate, so it needs no reference counting: it fills the arrays that its caller passes.
    `reorder_sums` lets a floating-point sum run in vector lanes.
    """
    if function is None:
        return functools.partial(kernel, reorder_sums=reorder_sums)
    dispatcher = _make_dispatcher(function, fastmath={"reassoc", "contract"} if reorder_sums else False)
    if not numba.config.DISABLE_JIT:
        try:
            dispatcher._cache = _StampedCache(function)
        except RuntimeError:  # No cache directory is writable.
            dispatcher._cache = _DisabledCache()
    return dispatcher


def inlined(function: Callable) -> Compiled:
    """Compile a small function into the kernels that call it. Python cannot call it."""
    return _make_dispatcher(function, fastmath=False, forceinline=True, no_cpython_wrapper=True)


def _make_dispatcher(function: Callable, **options: object) -> numba.core.dispatcher.Dispatcher:
    return numba.njit(
        function,
        pipeline_class=KernelCompiler,
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        _nrt=False,
        **options,
    )


class _CacheFiles:
    """One file per compiled overload, named by its key and source stamp, so no index can go stale."""

    def __init__(self, prefix: Path, stamp: str) -> None:
        self.prefix = prefix
        self.stamp = stamp

    def load(self, key: object) -> object:
        """Return the stored overload, or None if its file is absent or corrupt."""
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum = content[:_CHECKSUM_BYTES]
        payload = content[_CHECKSUM_BYTES:]
        if not payload or checksum != zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES):
            return None
        return pickle.loads(payload)

    def save(self, key: object, overload: object) -> None:
        """Write the overload atomically, so a concurrent process reads all of it or none."""
        path = self._get_path(key)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        payload = dumps(overload)
        try:
            temporary_path.write_bytes(zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def flush(self) -> None:
        for path in self.prefix.parent.glob(f"{self.prefix.name}.*.nbc"):
            path.unlink(missing_ok=True)

    def _get_path(self, key: object) -> Path:
        identity = repr((key, self.stamp, numba.__version__, bool(numba.config.BOUNDSCHECK)))
        return Path(f"{self.prefix}.{hashlib.sha256(identity.encode()).hexdigest()[:24]}.nbc")


class _StampedCache(FunctionCache):
    """Numba's cache, keyed by the source of the kernel's file and of the files that it imports."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        stamp = _compute_stamp(Path(function.__code__.co_filename))
        self._cache_file = _CacheFiles(Path(self._cache_path, self._impl.filename_base), stamp)

    def _index_key(self, signature: ArgumentTypes, codegen: Codegen) -> tuple[object, ...]:
        argument_types, *target = super()._index_key(signature, codegen)
        return [str(argument_type) for argument_type in argument_types], *target

    def load_overload(self, signature: ArgumentTypes, context: BaseContext) -> CompileResult | None:
        # Numba's own method first imports all that compiling needs, which takes a quarter of a second.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            overload = self._load_overload(signature, context)
        if overload is None:
            _print_compile_notice("Later runs skip this.")
        return overload

    def save_overload(self, signature: ArgumentTypes, overload: CompileResult) -> None:
        with contextlib.suppress(OSError):  # After a failed write, the next process compiles again.
            super().save_overload(signature, overload)


class _DisabledCache(NullCache):
    def load_overload(self, signature: ArgumentTypes, context: BaseContext) -> None:
        _print_compile_notice("To keep the result, set NUMBA_CACHE_DIR to a writable directory.")


@functools.cache
def _print_compile_notice(advice: str) -> None:
    print_notice(f"knnkit: compiling for this processor, which takes some seconds. {advice}")


@functools.cache
def _compute_stamp(path: Path) -> str:
    """Hash a source file and all of the package's files that it imports, directly or indirectly."""
    sources = {path: _read_source(path)}
    pending_paths = [path]
    while pending_paths:
        for imported_path in _find_imports(pending_paths.pop()):
            if imported_path not in sources:
                sources[imported_path] = _read_source(imported_path)
                pending_paths.append(imported_path)
    return hashlib.sha256(b"".join(sorted(sources.values()))).hexdigest()


@functools.cache
def _find_imports(path: Path) -> list[Path]:
    """Return the package's files that `path` imports. A subpackage stands for all of its modules."""
    imported_paths: list[Path] = []
    for module_name in _IMPORT_PATTERN.findall(_read_source(path)):
        module_path = _PACKAGE_PARENT.joinpath(*module_name.decode().split("."))
        imported_paths += (
            module_path.glob("*.py") if module_path.is_dir() else [module_path.with_suffix(".py")]
        )
    return imported_paths


@functools.cache
def _read_source(path: Path) -> bytes:
    return path.read_bytes()
