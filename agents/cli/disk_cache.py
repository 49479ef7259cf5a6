"""JAX's disk cache of compiled programs. The command line sets it up; importing the library does not."""

import contextlib
import functools
import os
import time
import types
from pathlib import Path
from typing import Any

import jax
from jax._src import compiler

_CACHE_BYTES = 2**30
_FIRST_TO_LOAD_CALLBACKS, _FIRST_TO_STORE_CALLBACKS = (0, 8, 2), (0, 11)


def use_disk_cache() -> None:
    """Keep compiled programs for the next command. JAX's own variables win over this."""
    if _FIRST_TO_LOAD_CALLBACKS <= jax.__version_info__ < _FIRST_TO_STORE_CALLBACKS:
        _store_programs_with_callbacks()
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not jax.config.values["jax_enable_compilation_cache"]:
        return
    with contextlib.suppress(OSError, RuntimeError):  # no home folder, or one that is read-only
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fenv")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            # An entry whose writer was killed has no time of last use, and JAX would never store another.
            for entry in folder.glob("*-cache"):
                entry.with_name(entry.name.removesuffix("cache") + "atime").open("ab").close()
            jax.config.update("jax_compilation_cache_dir", str(folder))
            if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
                jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


@functools.cache
def _store_programs_with_callbacks() -> None:
    """Those that call a simulator or MuJoCo. A program names each callback by its place in a list, which it is given
    anew when it is loaded. These versions of JAX can do that, but their cache does not ask them to.
    """
    usual = compiler.compile_or_get_cached

    def compile_or_get_cached(
        backend: Any, module: Any, devices: Any, options: Any, callbacks: Any, device_list: Any, *others: Any
    ) -> Any:
        is_ours = callbacks and backend.platform == "cpu"
        if not (key := is_ours and compiler._get_cache_key(options, backend, module, devices)):
            return usual(backend, module, devices, options, callbacks, device_list, *others)
        key += "-with-callbacks"  # under JAX's own key, a script would load it without them
        name = module.operation.attributes["sym_name"].value
        load = functools.partial(backend.deserialize_executable, host_callbacks=callbacks)
        loader: Any = types.SimpleNamespace(runtime_type=backend.runtime_type, deserialize_executable=load)
        program, _ = compiler._cache_read(name, key, options, loader, device_list)
        if program is None:
            started = time.monotonic()
            program = compiler.backend_compile_and_load(backend, module, device_list, options, callbacks)
            compiler._cache_write(key, time.monotonic() - started, name, backend, program, host_callbacks=[])
        return program

    compiler.compile_or_get_cached = compile_or_get_cached  # type: ignore[assignment]
