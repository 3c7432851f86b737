"""The `rt.engine.Decomposition` that describes a segment's phases and flows to the runtime."""

import zlib
from collections.abc import Callable, Iterator

from hpfpy.codegen.listing import INDENT, Expression, Item, Listing, lambda_of, tuple_of
from hpfpy.codegen.steady import Site
from hpfpy.decomposition.estimates import Rounds, Shape
from hpfpy.decomposition.layouts import Segment
from hpfpy.decomposition.phases import Phase, batch_buffers
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Decide, Expr, Launch, LibraryCall, Place, Transform, Var
from hpfpy.ir.printing import Printer

Sites = Callable[[Launch | Transform], Site]


def describe_decomposition(name: str, decide: Decide, sites: Sites) -> list[str]:
    """The lines that define `name`, which is called on the operands of `decide`."""
    segment: Segment = decide.segment
    numbers = {phase: number for number, phase in enumerate(segment.phases)}
    shapes: dict[Buffer, Shape] = {}
    for sized in segment.phases.values():
        shapes = dict(sorted(sized.shapes.items(), key=lambda item: item[0].name)) | shapes
    arrays: list[Item] = []
    for buffer, shape in shapes.items():
        if isinstance(shape, tuple):
            made: list[Item] = [tuple_of(list(map(_code, shape)), "shape="), f"dtype={buffer.element.name!r}"]
            arrays.append(Listing(f"{buffer.name!a}: rt.engine.Array(", made, ")"))
        elif shape != buffer:
            arrays.append(f"{buffer.name!a}: {shape.name!a}")
    flows = []
    for (source, written), reader, read in segment.flows:
        rounds = segment.phases[source].rounds if source else ()
        if not isinstance(reader.statement, Place):  # A directive takes back whatever is written.
            rounds = tuple(loop for loop in rounds if loop in segment.phases[reader].rounds)
        ends = [f"source={numbers[source] if source else None}", f"written={written.name!a}"]
        ends += [f"reader={numbers[reader]}", f"read={read.name!a}"]
        flows.append(Listing("rt.engine.Flow(", [*ends, *_times(rounds)], ")"))
    buffers = [operand for operand in decide.code.args if isinstance(operand, Buffer)]
    scalars = [operand for operand in decide.code.args if isinstance(operand, Var)]
    graph: list[Item] = [tuple_of([_phase(segment, phase, sites) for phase in numbers], "phases=")]
    graph += [tuple_of(flows, "flows=")] if flows else []
    graph += [Listing("arrays={", arrays, "}")] if arrays else []
    function = Listing(lambda_of([v.name for v in scalars], "rt.engine.Graph(", "graph"), graph, ")")
    identity = f"{name} {zlib.crc32(str(function).encode()):08x}"
    fields: list[Item] = [
        ascii(identity),
        tuple_of([ascii(b.name) for b in buffers], "buffers="),
        function,
    ]
    return Listing(f"{name} = rt.engine.Decomposition(", fields, ")").lines(len(INDENT))


def _code(expr: Expr, keyword: str = "") -> Expression:
    return Expression(Printer().tree(expr), keyword)


def _times(rounds: Rounds) -> Iterator[Item]:
    if rounds:
        yield _code(algebra.product(length for _, length in rounds), "times=")


def _phase(segment: Segment, phase: Phase, sites: Sites) -> Listing:
    s, sized = phase.statement, segment.phases[phase]
    fields: list[Item]
    if isinstance(s, Place):
        fields = [f"rt.engine.Directive(line={s.span.line}, buffer={s.buffer.name!a}, axes={s.axes})"]
    elif isinstance(s, Launch | Transform):
        name, interface = sites(s)
        # What is not known only shifts subscripts.
        sizes = (sized.values.get(size, algebra.ZERO) for size in interface.sizes)
        fields = [name, tuple_of(list(map(_code, sizes)), "sizes=")]
    else:
        dims = tuple_of(list(map(str, s.dims)), "dims=")
        fields = [
            Listing("rt.engine.Batch(", [f"line={s.span.line}", dims, f"results={len(s.targets)}"], ")")
        ]
    if isinstance(s, LibraryCall):
        fields.append(tuple_of([ascii(buffer.name) for buffer in batch_buffers(s)], "buffers="))
    fields += _times(sized.rounds)
    number, region = next((k, region) for k, region in enumerate(segment.regions) if phase in region)
    if len(region) > 1:
        fields.append(f"merged={number}")
    if (directions := tuple(direction for direction, _ in region[phase])) != tuple(range(phase.dims)):
        fields.append(f"directions={directions}")
    if backwards := tuple(dim for dim, (_, scale) in enumerate(region[phase]) if scale < 0):
        fields.append(f"reversed={backwards}")
    if phase.pipelined:
        fields.append("pipelined=True")
    return Listing("rt.engine.Phase(", fields, ")")
