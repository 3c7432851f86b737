"""The functions of NumPy and SciPy that run on each rank's and each thread's share of their operands.

A signature lists the *core* axes of the leading parameters and of the results, as for a generalized ufunc.
They must be whole. The other axes broadcast, and are split. An extent may be computed from others, and
from the function's integer arguments. Any further array among the arguments is whole on every rank.

The compiler asks the function itself, on stand-ins, for valid arguments, dtypes and memory order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from ctypes import CDLL
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpfpy_runtime.library import fourier, ordering, systems
from hpfpy_runtime.library.fourier import Form

Options = Mapping[str, Any]

Axes = tuple[tuple[int, int | None], ...]
"""For each axis that the library sees: the buffer's axis, and the batch's dim or None for a core axis."""


@dataclass(frozen=True)
class Entry:
    """`signature` may be a function of the arguments, which gives None for forms that Python must run.

    along     the one core axis is where the argument `axis` says, not last
    halo      from the arguments, how far a result's element reaches along each axis
    local     does a share's work instead of the function, which it is given first, and stores it in `out`
    native    given a library of kernels first, returns the function's result sooner, or else None
    line      does the work, on all ranks and threads, if the operand is a single line
    in_place  `local` needs no temporaries, and its `out` may be its operand
    fourier   the runtime's own transform does the work, unless the length has a large prime factor
    blas      it calls BLAS, and its work grows faster than its data
    locks     OpenBLAS takes a lock for each matrix, so threads lose on small ones
    """

    signature: str | Callable[[Options], str | None]
    along: bool = False
    halo: Callable[[Options], ArrayLike] | None = None
    local: Callable[..., Any] | None = None
    native: Callable[..., Any] | None = None
    line: Callable[..., Any] | None = None
    in_place: bool = False
    fourier: Form | None = None
    blas: bool = False
    locks: bool = False

    def call(
        self, library: CDLL, function: Callable[..., Any], operands: list[Any], options: Options
    ) -> tuple[Any, ...]:
        values = self.native(library, *operands, **options) if self.native else None
        values = function(*operands, **options) if values is None else values
        return values if isinstance(values, tuple) else (values,)


def _into(function: Callable[..., Any], *operands: Any, **options: Any) -> None:
    function(*operands, **options)


def ufunc_entry(ufunc: np.ufunc) -> Entry:
    """Any element-wise ufunc, such as those of scipy.special."""
    return Entry(f"{'[], ' * ufunc.nin}-> {'[], ' * ufunc.nout}", local=_into)


_LENGTHS = {"complex": ("m", "n"), "half": ("m // 2 + 1", "n // 2 + 1"), "real": ("2 * (m - 1)", "n")}


def _transform(form: Form | None) -> Entry:
    natural, given = _LENGTHS[form.result if form else "complex"]
    return Entry(
        lambda a: f"[m] -> [{natural if a.get('n') is None else given}]",
        along=True,
        local=form and fourier.transform,
        in_place=bool(form),
        fourier=form,
    )


def _stack(signature: str | Callable[[Options], str | None], locks: bool = False) -> Entry:
    return Entry(signature, blas=True, locks=locks)


def _solve(a: Options) -> str:
    return "[n, n], [n] -> [n]" if np.ndim(a["b"]) == 1 else "[n, n], [n, k] -> [n, k]"


def _svd(a: Options) -> str:
    if not a.get("compute_uv", True):
        return "[m, n] -> [min(m, n)]"
    rows, columns = ("m", "n") if a.get("full_matrices", True) else ("min(m, n)",) * 2
    return f"[m, n] -> [m, {rows}], [min(m, n)], [{columns}, n]"


_QR = {
    "reduced": "[m, n] -> [m, min(m, n)], [min(m, n), n]",
    "complete": "[m, n] -> [m, m], [m, n]",
    "r": "[m, n] -> [min(m, n), n]",
}


def _filter(halo: Callable[[Options], ArrayLike], along: bool = False) -> Entry:
    return Entry(lambda a: "[] -> []" if a.get("axes") is None else None, along=along, halo=halo)


def _bell(a: Options) -> ArrayLike:
    radius = np.array(a.get("radius"), float)  # None becomes NaN.
    return np.where(np.isnan(radius), np.multiply(a["sigma"], a.get("truncate", 4.0)) + 1, radius)


def _window(a: Options) -> ArrayLike:
    shaped = a.get("weights", a.get("footprint"))
    size = np.asarray(a["size"] if shaped is None else np.shape(shaped))
    return np.asarray(size // 2 + np.abs(a.get("origin", 0)))


def _each(home: str, names: str, entry: Entry) -> dict[str, Entry]:
    return {f"{home}.{name}": entry for name in names.split()}


ENTRIES: dict[str, Entry] = {
    **{f"numpy.fft.{name}": _transform(form) for name, form in fourier.FORMS.items()},
    **{f"scipy.fft.{name}": _transform(fourier.FORMS[name]) for name in ("rfft", "irfft", "hfft", "ihfft")},
    **_each("scipy.fft", "dct idct dst idst", _transform(None)),
    "numpy.sort": Entry("[n] -> [n]", along=True, local=ordering.sort_lines, line=ordering.sort),
    "numpy.argsort": Entry("[n] -> [n]", along=True, native=ordering.stable_order, line=ordering.argsort),
    "numpy.partition": Entry("[n] -> [n]", along=True, line=ordering.partition),
    "numpy.argpartition": Entry("[n] -> [n]", along=True, line=ordering.argpartition),
    "hpfpy_runtime.library.ordering.ranked": Entry("[n], [k] -> [k]", line=ordering.select),
    "numpy.matmul": Entry("[m, k], [k, n] -> [m, n]", local=_into, blas=True),
    "numpy.linalg.solve": Entry(_solve, native=systems.solve, blas=True, locks=True),
    "numpy.linalg.inv": Entry("[n, n] -> [n, n]", native=systems.solve, blas=True, locks=True),
    "numpy.linalg.cholesky": _stack("[n, n] -> [n, n]", locks=True),
    "numpy.linalg.det": _stack("[n, n] -> []", locks=True),
    "numpy.linalg.slogdet": _stack("[n, n] -> [], []", locks=True),
    "numpy.linalg.eigh": _stack("[n, n] -> [n], [n, n]"),
    "numpy.linalg.eigvalsh": _stack("[n, n] -> [n]"),
    "numpy.linalg.svd": _stack(_svd),
    "numpy.linalg.svdvals": _stack("[m, n] -> [min(m, n)]"),
    "numpy.linalg.qr": _stack(lambda a: _QR.get(a.get("mode", "reduced"))),
    "numpy.linalg.pinv": _stack(
        lambda a: None if np.ndim(a.get("rcond", a.get("rtol"))) else "[m, n] -> [n, m]"
    ),
    **_each("scipy.ndimage", "gaussian_filter gaussian_laplace gaussian_gradient_magnitude", _filter(_bell)),
    "scipy.ndimage.gaussian_filter1d": _filter(_bell, along=True),
    **_each("scipy.ndimage", "convolve correlate minimum_filter maximum_filter", _filter(_window)),
    **_each("scipy.ndimage", "median_filter rank_filter percentile_filter", _filter(_window)),
    **_each(
        "scipy.ndimage", "convolve1d correlate1d minimum_filter1d maximum_filter1d", _filter(_window, True)
    ),
    **_each("scipy.ndimage", "laplace sobel prewitt", _filter(lambda a: 1)),
    "scipy.ndimage.spline_filter1d": Entry("[n] -> [n]", along=True),
    # Its running sum carries rounding, and a NaN, to the end of the line.
    "scipy.ndimage.uniform_filter1d": Entry("[n] -> [n]", along=True),
}
