"""What hpfpy is measured against, beside NumPy. A peer is a function named after its kernel.

It takes the kernel's arguments and has its effects. The names are listed here so that planning a run
need not import Numba, SciPy, Devito or MPI.
"""

IMPLEMENTED = {
    "scipy": ("lu", "lu_loops", "cholesky", "triangular_solve", "csr_matvec"),
    "numba": (
        *("jacobi2d", "jacobi2d_inplace", "heat3d", "fdtd2d", "horizontal_diffusion", "elementwise"),
        *("matvec", "softmax", "adi", "lu", "lu_loops", "gauss_seidel", "shortest_paths", "edit_distance"),
        *("nbody", "mandelbrot", "csr_matvec", "packed_triangle"),
    ),
    "c-mpi": ("jacobi2d", "heat3d", "transpose", "jacobi_converging", "cg_stencil"),
    "devito": ("jacobi2d", "heat3d", "wave3d"),
}
