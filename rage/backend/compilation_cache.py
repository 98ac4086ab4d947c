"""Enable JAX's persistent compilation cache, and recover from corrupt entries.

JAX writes entries non-atomically and never overwrites one, so an entry truncated by a killed process or a full disk
would be unreadable permanently. When a read fails, JAX issues a warning that names the module, compiles the module,
and stores the executable if the entry does not exist. Deleting the entry during that warning therefore repairs it.
"""

import contextlib
import functools
import glob
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

READ_ERROR_PATTERN = r"Error reading persistent compilation cache entry for '(?P<module_name>[^']*)'"
WRITE_ERROR_PATTERN = r"Error writing persistent compilation cache entry"


def cache_compilations(directory: str | Path | None = None) -> None:
    """Enable the persistent compilation cache, so that later processes reuse the executables of this one.

    Args:
        directory: The cache directory. By default, the directory that JAX is configured with or, if there is none, a
            subdirectory of the user's cache directory.
    """
    compilation_cache.set_cache_dir(str(directory or _get_default_directory()))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX reads its cache options only when it initializes the cache.

    # A full or read-only disk costs only compilation time, and JAX would warn for each executable.
    warnings.filterwarnings("ignore", WRITE_ERROR_PATTERN)
    # JAX reports a corrupt entry as a warning and never overwrites it, so `_handle_warning` deletes the entry.
    warnings.filterwarnings("always", READ_ERROR_PATTERN)
    is_handler_installed = getattr(warnings.showwarning, "func", None) is _handle_warning
    if not is_handler_installed:
        warnings.showwarning = functools.partial(_handle_warning, warnings.showwarning)


def _get_default_directory() -> str | Path:
    """Return the configured cache directory, which is "" if caching is disabled, or else one in the user's cache."""
    configured = jax.config.values["jax_compilation_cache_dir"] or os.environ.get("JAX_COMPILATION_CACHE_DIR")
    return platformdirs.user_cache_path("rage") / "compiled" if configured is None else configured


def _handle_warning(show_warning: Callable[..., None], message: Warning | str, *args: Any, **kwargs: Any) -> None:
    """Delete the cache entries that a read error warning refers to, and pass any other warning to `show_warning`.

    It replaces `warnings.showwarning`. JAX never overwrites a corrupt compilation cache entry, but recompiles after
    this warning and stores the executable if the entry is gone.
    """
    if read_error := re.match(READ_ERROR_PATTERN, str(message)):
        _delete_entries(read_error["module_name"])
    else:
        show_warning(message, *args, **kwargs)


def _delete_entries(module_name: str) -> None:
    """Delete the cached executables of the XLA module `module_name`, for all shapes: JAX does not say which failed."""
    cache_directory = Path(jax.config.values["jax_compilation_cache_dir"])
    for entry_path in cache_directory.glob(f"{glob.escape(module_name)}-*"):
        with contextlib.suppress(OSError):  # The directory is read-only, or another process deleted the entry.
            entry_path.unlink()
