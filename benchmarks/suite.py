"""The registry of kernels.

for kernel in KERNELS.values():
    kernel.path  # the .hpy file; its entry function is `kernel`
    kernel.inputs("tiny")  # fresh arguments
    kernel.function()  # the entry function, run by CPython and NumPy
"""

import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpfpy.benchmarks import inputs
from hpfpy.benchmarks.inputs import Arguments

HERE = Path(__file__).parent
PRESETS = ("tiny", "quick", "full")

Size = tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """A source file with its inputs.

    Work grows as the first size to the `power`; 0 marks a fixed problem. `tolerance` is relative to an
    array's largest value, and 0 where hpfpy promises NumPy's bits. Where CPython is too slow, it runs
    with the first size cut to `reference_extent`. `directives` are alternatives to the automatic layout.
    """

    name: str
    group: str
    path: Path
    make: Callable[..., Arguments]
    sizes: Mapping[str, Size]
    power: int
    tolerance: float = 0.0
    reference_extent: int | None = None
    directives: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_program(self) -> bool:
        return not self.power

    def size(self, preset: str, scale: float = 1) -> Size:
        """The size of a preset, stretched to `scale` times the work."""
        extent, *rest = self.sizes[preset]
        return (round(extent * scale ** (1 / self.power)) if self.power else extent, *rest)

    def reference_size(self, size: Size) -> Size:
        return (min(size[0], self.reference_extent or size[0]), *size[1:])

    def inputs(self, preset: str) -> Arguments:
        return self.make(*self.size(preset))

    def function(self) -> Callable[..., Any]:
        namespace: dict[str, Any] = {"__name__": self.name}
        exec(compile(self.path.read_text(), self.path, "exec"), namespace)
        entry: Callable[..., Any] = namespace["kernel"]
        return entry


def _kernel(name: str, group: str, power: int, tiny: Size, quick: Size, full: Size, **options: Any) -> Kernel:
    sizes = {"tiny": tiny, "quick": quick, "full": full}
    return Kernel(
        name, group, HERE / "kernels" / f"{name}.hpy", getattr(inputs, name), sizes, power, **options
    )


def _program(name: str, *quick: Any, group: str = "programs", **options: Any) -> Kernel:
    """A whole program. Its "size" picks its first test case, `make(*quick)` or `large()`."""

    def make(choice: int) -> Arguments:
        cases = runpy.run_path(str(HERE / "programs" / f"{name}.inputs.py"))
        makers = (lambda: cases["inputs"]()[0], lambda: cases["make"](*quick), cases["large"])
        return tuple(makers[choice]())

    sizes = {preset: (choice,) for choice, preset in enumerate(PRESETS)}
    return Kernel(name, group, HERE / "programs" / f"{name}.hpy", make, sizes, 0, **options)


def _layouts(arrays: str, **by_hand: dict[str, str]) -> dict[str, tuple[str, ...]]:
    """`arrays` by rows and by columns, and other sets of directives, each as {formats: arrays}."""
    variants = {"rows": {"BLOCK, *": arrays}, "columns": {"*, BLOCK": arrays}} | by_hand
    return {
        name: tuple(f"DISTRIBUTE ({formats}) :: {names}" for formats, names in variant.items())
        for name, variant in variants.items()
    }


_ADI = _layouts("u, v, c, d", turning={"BLOCK, *": "u", "*, BLOCK": "v"})
_FILTER = _layouts("image", turning={"BLOCK, *": "image", "*, BLOCK": "smooth"})
_CHAIN = _layouts("a, c", replicating={"BLOCK, *": "a, c", "*, *": "b, d"})


SUMS = 1e-10  # Reordered sums in double precision.

_ALL = (
    _kernel("jacobi2d", "stencils", 2, (23, 3), (2000, 16), (4000, 16)),
    _kernel("jacobi2d_inplace", "stencils", 2, (23, 5), (2000, 16), (4000, 24)),
    _kernel("heat3d", "stencils", 3, (11, 2), (128, 8), (256, 8)),
    _kernel("wave3d", "stencils", 3, (13, 2), (128, 4), (256, 8), reference_extent=128),
    _kernel("fdtd2d", "stencils", 2, (19, 5), (1500, 16), (3000, 20)),
    _kernel("shallow_water", "stencils", 2, (17, 3), (1000, 10), (2000, 10), tolerance=SUMS),
    _kernel("cavity_flow", "stencils", 2, (17, 3), (600, 5), (1200, 8)),
    _kernel("convolution", "stencils", 2, (19, 3), (2000, 5), (4000, 7)),
    _kernel("jacobi_converging", "iterative", 2, (17, 30), (192, 1000), (192, 5000)),
    _kernel("cg_stencil", "iterative", 2, (17, 20), (192, 300), (192, 300), tolerance=1e-6),
    _kernel("horizontal_diffusion", "one-pass", 2, (9, 5), (256, 60), (448, 80)),
    _kernel("elementwise", "one-pass", 1, (101,), (8_000_000,), (16_000_000,)),
    _kernel("matvec", "one-pass", 2, (23,), (4000,), (6000,), tolerance=SUMS),
    _kernel("softmax", "one-pass", 1, (13, 21), (8000, 1000), (32_000, 1000), tolerance=1e-5),
    _kernel("transpose", "one-pass", 2, (101,), (3000,), (4000,)),
    _kernel("vertical_mixing", "sweeps", 2, (7, 6, 2), (160, 60, 2), (256, 60, 3)),
    _kernel("adi", "sweeps", 2, (17, 2), (1000, 4), (2000, 5), directives=_ADI),
    _kernel("recursive_filter", "sweeps", 2, (17,), (2000,), (3500,), directives=_FILTER),
    _kernel("least_squares", "products", 2, (23, 3), (4000, 10), (8000, 10), tolerance=SUMS),
    _kernel("matmul_chain", "products", 3, (13,), (1000,), (2000,), tolerance=SUMS, directives=_CHAIN),
    _kernel("covariance", "products", 1, (41, 7), (10_000, 500), (20_000, 800), tolerance=SUMS),
    _kernel("triangular_update", "products", 2, (19, 7), (1500, 300), (3000, 500), tolerance=SUMS),
    _kernel("lu", "wavefronts", 3, (23,), (1200,), (3000,), tolerance=SUMS, reference_extent=800),
    _kernel("lu_loops", "wavefronts", 3, (19,), (1200,), (3000,), tolerance=SUMS, reference_extent=150),
    _kernel("cholesky", "wavefronts", 3, (23,), (1200,), (3000,), tolerance=SUMS),
    _kernel("triangular_solve", "wavefronts", 2, (29,), (3000,), (6000,), tolerance=SUMS),
    _kernel("gauss_seidel", "wavefronts", 2, (17, 3), (1500, 10), (3000, 20), reference_extent=200),
    _kernel("shortest_paths", "wavefronts", 3, (19,), (700,), (1200,)),
    _kernel("edit_distance", "wavefronts", 2, (23,), (4000,), (8000,), reference_extent=600),
    _kernel("knapsack", "wavefronts", 1, (53, 9), (1_000_000, 100), (4_000_000, 100)),
    _kernel("nbody", "particles", 2, (19, 2), (1500, 4), (3000, 5), tolerance=SUMS),
    _kernel(
        "particle_in_cell", "particles", 1, (101, 8, 3), (10**6, 256, 5), (4 * 10**6, 512, 8), tolerance=1e-8
    ),
    _kernel("mandelbrot", "compute", 2, (13, 12), (600, 60), (1200, 80), tolerance=1e-9),
    _kernel("polynomial_map", "compute", 1, (37, 2), (100_000, 100), (200_000, 200), tolerance=SUMS),
    _kernel(
        "csr_matvec",
        "irregular",
        1,
        (41, 2),
        (500_000, 10),
        (10**6, 20),
        tolerance=SUMS,
        reference_extent=10**4,
    ),
    _kernel("edge_flux", "irregular", 1, (41, 3), (500_000, 10), (2_000_000, 10), tolerance=SUMS),
    _kernel("packed_triangle", "irregular", 2, (13, 2), (3000, 5), (5000, 10), reference_extent=400),
    _kernel("butterfly", "irregular", 1, (32,), (2**21,), (2**23,), reference_extent=2**15),
    _program("acoustic3d", (91, 87, 101), 16, 101, 3, tolerance=1e-9),
    _program("adi_diffusion", 701, 603, 1e-5, 12, 4, 3, tolerance=1e-9, directives=_layouts("u, kappa")),
    _program("cg_csr", 301, 353, 0.01, "int32", 3, tolerance=1e-6),
    _program("gray_scott", 601, 703, 40, 3, tolerance=1e-9),
    _program("kmeans", 100_003, 7, 17, 15, 3, tolerance=1e-9),
    _program("lbm_d2q9", 451, 303, 30, 3, tolerance=1e-8),
    _program("multigrid", 1025, 1537, 4, 3, tolerance=1e-9),
    _program("smith_waterman", 503, 601, 3),
    _program("american_option", 100_003, 20, 3, group="fields", tolerance=1e-8),
    _program("hidden_markov", 3001, 60, 6, 2, 3, group="fields", tolerance=1e-9),
    _program("ising", 602, 598, 10, 3, group="fields", tolerance=1e-9),
    _program("spiking_network", 1001, 30, 3, group="fields", tolerance=1e-7),
    _program("tomography", 301, 16, 2, group="fields", tolerance=1e-9),
    _program("spectral_ns", 256, 10, group="libraries", tolerance=1e-8),
    _program("fem_cg", 150, 150, group="libraries", tolerance=1e-7),
    _program("mc_heston", 100_003, 30, group="libraries", tolerance=1e-9),
    _program("climate_anom", 20, 50, 100, 3, group="libraries", tolerance=1e-8),
)

KERNELS = {kernel.name: kernel for kernel in _ALL}

#: What the quick preset runs unless kernels are named: one or two of each group.
QUICK = (
    *("jacobi2d", "heat3d", "elementwise", "softmax", "adi", "matmul_chain", "lu", "gauss_seidel"),
    *("nbody", "mandelbrot", "csr_matvec", "edge_flux", "gray_scott", "multigrid"),
)


def select(names: tuple[str, ...], preset: str) -> list[Kernel]:
    """The kernels with these names or in these groups, or else the preset's own. "all" is every kernel."""
    groups = {kernel.group for kernel in _ALL}
    if unknown := [name for name in names if name not in {*KERNELS, *groups, "all"}]:
        raise ValueError(f"there is no kernel or group `{unknown[0]}`; `hpfpy bench --list` shows them")
    wanted = set(names or (QUICK if preset == "quick" else ["all"]))
    return [kernel for kernel in _ALL if wanted & {kernel.name, kernel.group, "all"}]
