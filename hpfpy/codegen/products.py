"""A matrix product as a C kernel that calls BLAS, so that a loop around it needs no Python on one rank."""

from hpfpy.analysis.aliases import Aliases
from hpfpy.codegen.c_expressions import CPrinter
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.kernels import Interface, Kernel, unpack_arguments
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr, Load, Product, Store, Var
from hpfpy.ir.walk import loads, names, perfect_nest, substitute, trips


def emit_product(product: Product, interface: Interface, aliases: Aliases) -> Kernel | None:
    """None for odd strides, which BLAS does not take."""
    loops, (store,) = perfect_nest(product.nest)
    assert isinstance(store, Store)
    rows, columns, inner = (loop.index for loop in loops)
    factors = loads(store.value)
    if len(factors) != 2:
        return None
    left, right = factors if rows in names(factors[0]) else factors[::-1]
    matrices = [(store.target, rows, columns), (left, rows, inner), (right, inner, columns)]
    slow = [_slow_axis(*matrix) for matrix in matrices]
    if None in slow or slow[0] != rows:
        return None
    out = Writer(c := CPrinter(frozenset()), {}, algebra.ZERO, set())
    arrays = unpack_arguments(out, interface, frozenset(), aliases)
    origin: dict[Var, Expr] = dict.fromkeys((rows, columns, inner), algebra.ZERO)
    arguments = [c.index(trips(loop)) for loop in loops]
    for (element, first, _), axis in zip(matrices, slow, strict=True):
        assert axis is not None
        corner, below = (
            c.value(substitute(element, origin | {axis: at})) for at in (algebra.ZERO, algebra.ONE)
        )
        if element is not store.target:
            arguments.append("HP_AS_IS" if axis == first else "HP_TRANSPOSED")
        arguments += [f"&{corner}", f"&{below} - &{corner}"]
    kind = "HP_COMPLEXES" if store.target.type.kind == "c" else "HP_REALS"
    out.line(f"hp_gemm({kind}, sizeof {c.value(substitute(store.target, origin))}, {', '.join(arguments)});")
    out.line("return 0;")
    return (
        None
        if c.errors
        else Kernel("\n".join(out.lines), arrays, (), frozenset(), names=(*c.names.values(),))
    )


def _slow_axis(element: Load, *axes: Var) -> Var | None:
    """Of a matrix's two indices, the one that steps forwards over rows, if the other walks along them."""
    if len(element.indices) < 2:
        return None
    *leading, last = (algebra.linear(index)[0] for index in element.indices)
    for fast, slow in (axes, axes[::-1]):
        steps = [terms[slow] for terms in leading if slow in terms]
        if last.get(fast) == 1 and slow not in last and len(steps) == 1 and steps[0] > 0:
            return slow
    return None
