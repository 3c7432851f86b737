"""Where compiled code is kept between runs."""

import os
from pathlib import Path


def directory() -> Path:
    """The cache directory, created if need be: `HPFPY_CACHE`, else the user's cache for hpfpy."""
    from platformdirs import user_cache_path

    chosen = os.environ.get("HPFPY_CACHE")
    path = Path(chosen).expanduser().absolute() if chosen else user_cache_path("hpfpy")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        advice = f"cannot make the cache directory ({error.strerror}); set HPFPY_CACHE to a writable one"
        raise OSError(error.errno, advice, str(path)) from None
    return path
