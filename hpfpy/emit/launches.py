"""Launches as mpi4py: the messages that the planners give, around calls of C or of BLAS."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import hpfpy_runtime as rt
from hpfpy.codegen.calls import Receipt, receipt, scalar_arguments
from hpfpy.codegen.decompositions import describe_decomposition
from hpfpy.codegen.kernels import Interface
from hpfpy.codegen.library import quote
from hpfpy.codegen.listing import Listing
from hpfpy.codegen.regions import Context, describe_region
from hpfpy.codegen.steady import Site
from hpfpy.codegen.suites import Line, render
from hpfpy.codegen.tasks import describe_tasks
from hpfpy.diagnostics import Diagnostic
from hpfpy.emit import messages
from hpfpy.emit.formulas import Slices, slice_of
from hpfpy.emit.knowledge import Writer, refusal, safe
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Decide, Launch, Load, Product, Store, Tasks, Transform, Var
from hpfpy.ir.walk import effects, loads, perfect_nest
from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.state import Facts, intern
from hpfpy_runtime.describe.kernel import Kernel
from hpfpy_runtime.execute import queue
from hpfpy_runtime.place.decision import Choice
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.plan.tasks import actions
from hpfpy_runtime.plan.tasks.dealing import Dealt
from hpfpy_runtime.plan.tasks.runs import Scheduled, scheduled
from hpfpy_runtime.program.operations import BOX, DISCARDED, Run
from hpfpy_runtime.program.reductions import UFUNCS, identity, neutral

CALLS_LIBRARY = "it calls NumPy or SciPy on whole axes, such as for an FFT or a sort"
_LABELS = ("rows", "columns", "inner")


class _Symbols:
    """Stands for a library, of which only the names matter."""

    def __getattr__(self, name: str) -> Any:
        function: Any = ctypes.CFUNCTYPE(None)()
        function.symbol = name
        return function


class Described(NamedTuple):
    name: str
    kernel: Any
    interface: Interface
    launch: Launch
    receipt: Receipt


class Launcher:
    """Writes the launches of one function. `kernels` has the definitions of those that it has written."""

    def __init__(self, out: Writer, context: Context, stem: str) -> None:
        self.out, self.context, self.stem = out, context, stem
        self._described: dict[int, Described] = {}
        self.kernels: dict[str, list[str]] = {}
        self.choices: dict[object, Choice] = {}

    def _describe(self, s: Launch | Tasks) -> Described:
        """Also note that the module needs its kernel."""
        described = self._description(s)
        if not described.kernel.interpreted:
            definition = _definition(described.name, described.kernel)
            self.out.constants.helper("Kernel")
            self.kernels[described.name] = [f"# {quote(s.span)}", *definition]
        return described

    def _description(self, s: Launch | Tasks) -> Described:
        """What the runtime would be told."""
        if id(s) not in self._described:
            name = self.context.fresh(f"{self.stem}_{s.span.line}")
            if isinstance(s, Tasks):
                lines, interface, launch = describe_tasks(self.context, name, s)
            else:
                (lines, interface, _), launch = describe_region(self.context, name, s, frozenset()), s
            namespace: dict[str, Any] = {"rt": rt, "np": np, "math": math, "library": _Symbols()}
            exec("\n".join(lines), namespace)
            self._described[id(s)] = Described(
                name,
                namespace[name],
                interface,
                launch,
                receipt(launch, self.out.printer, self.context.fresh),
            )
        return self._described[id(s)]

    def decide(self, decide: Decide, facts: Sequence[Facts], scalars: Sequence[Any]) -> None:
        namespace: dict[str, Any] = {"rt": rt, "np": np, "math": math}

        def site(launch: Launch | Transform) -> Site:
            if isinstance(launch, Transform):
                raise refusal(CALLS_LIBRARY, launch.span)
            described = self._description(launch)
            namespace[described.name] = described.kernel
            return Site(described.name, described.interface)

        exec("\n".join(describe_decomposition("layouts", decide, site)), namespace)
        self.choices |= namespace["layouts"].solve(facts, scalars, queue.current().machine).sites

    def region(self, launch: Launch) -> None:
        out, region = self.out, self._describe(launch)
        if region.kernel.inspector is not None:
            raise refusal("its messages depend on the data, which say what elements it touches", launch.span)
        given = self._operands(region)
        if given is None:
            self._everywhere(region, "what it touches changes as the program runs")
            return
        sizes, facts = given
        arrays = list(region.interface.buffers)
        slots, choice = tuple(range(len(arrays))), self.choices.get(region.kernel)
        chain = (
            queue.current().root().launch(region.kernel, sizes, slots, [*map(intern, facts)], None, choice)
        )
        assert chain is not None
        plan = ChainPlan(chain)
        if plan.last.streamed:
            for slot in plan.last.streamed:
                out.gather(arrays[slot])
            self.region(launch)
            return
        if plan.last.scheduled:
            self._everywhere(region, "its subscripts are not linear")
            return
        for slot in plan.written:
            out.before_writing(arrays[slot], plan.states[slot].facts)
        for stage in plan.transfers.before:
            out.exchange(_purpose(stage.kind, arrays, stage.slots), stage.part, arrays)
        self._compute(region, plan)
        self._finish(region, shared=plan.last.partition is not None)
        for stage in plan.transfers.after:
            out.exchange(_purpose(stage.kind, arrays, stage.slots), stage.part, arrays)
        out.state.arrays |= {array: state.facts for array, state in zip(arrays, plan.states, strict=True)}

    def _operands(self, described: Described) -> tuple[tuple[int, ...], tuple[Facts, ...]] | None:
        facts = tuple(filter(None, (self.out.state.arrays[array] for array in described.interface.buffers)))
        sizes = (
            self.out.fix(*described.interface.sizes)
            if len(facts) == len(described.interface.buffers)
            else None
        )
        return None if sizes is None else (tuple(map(int, sizes)), facts)

    def _arguments(
        self, described: Described, extra: Sequence[str] = (), private: Sequence[Buffer] = ()
    ) -> list[str]:
        interface = described.interface
        arrays = [f"part[{private.index(b)}]" if b in private else safe(b.name) for b in interface.buffers]
        return [*arrays, *extra, *scalar_arguments(interface, self.out.printer)]

    def _compute(self, region: Described, plan: ChainPlan) -> None:
        out, step, arrays = self.out, plan.last, region.interface.buffers
        private = [arrays[entry.slot] for entry in step.private]
        if private:
            starts = [_number(neutral(p.op, step.facts[p.slot].dtype)) for p in step.private]
            copies = [
                f"np.full_like({safe(array.name)}, {start})"
                for array, start in zip(private, starts, strict=True)
            ]
            out.add(
                "# Each rank accumulates into a copy.", *Listing("part = [", copies, "]").lines(out.margin)
            )
        for counted, own in _boxes(plan).items():
            if all(len(some) == 1 for some in own.values()):
                where = out.constants.subscript({rank: some[0] for rank, some in own.items()})
                header, box = out.constants.condition(own), f"box[{where}]" if step.space else "()"
                header = f"if {header}:" if header else ""
            else:
                lists = [list(map(messages.literal, own.get(rank, ()))) for rank in range(out.size)]
                header, box = f"for piece in {messages.table(out.constants, 'BOXES', lists)}:", "piece"
            if header:
                with out.under(header):
                    self._call(region, box, private, counted)
            else:
                self._call(region, box, private, counted)
        for number, entry in enumerate(step.private):
            self._combine(step, safe(private[number].name), f"part[{number}]", entry.op, entry.extent)

    def _combine(self, step: Step, array: str, copy: str, op: str, extent: boxes.Block) -> None:
        where, ufunc = (
            ", ".join(f"{axis.start}:{axis.stop}" for axis in extent) or "...",
            f"np.{UFUNCS[op].__name__}",
        )
        total = f"comm.allreduce({copy}[{where}], op={ufunc})"
        if not step.region.interpreted:  # A matrix product sums from zero, and not from the array's values.
            total = f"{ufunc}({array}[{where}], {total})"
        self.out.add(f"{array}[{where}] = {total}")

    def _call(
        self, region: Described, box: str, private: Sequence[Buffer] = (), counted: bool = True
    ) -> None:
        if isinstance(product := region.launch.body[0], Product):
            self.out.add(f"rows, columns, inner = {box}", *self._product(product, private))
            return
        arguments = [box, *self._arguments(region, private=private), *([] if counted else ["counted=False"])]
        self.out.add(*Listing(f"{region.name}.run(", arguments, ")").lines(self.out.margin))

    def _product(self, product: Product, private: Sequence[Buffer]) -> list[str]:
        loops, (store,) = perfect_nest(product.nest)
        assert isinstance(store, Store)
        labels = dict(zip((loop.index for loop in loops), _LABELS, strict=True))
        left, right = loads(store.value)
        name = "part[0]" if private else safe(store.target.buffer.name)
        result = self._matrix(store.target, name, labels, "rows", "columns")
        factors = [
            self._matrix(left, safe(left.buffer.name), labels, "rows", "inner"),
            self._matrix(right, safe(right.buffer.name), labels, "inner", "columns"),
        ]
        if private:
            return [f"{result} = {' @ '.join(factors)}"]
        return Listing("np.matmul(", [*factors, f"out={result}"], ")").lines(self.out.margin)

    def _matrix(self, element: Load, name: str, labels: dict[Var, str], *axes: str) -> str:
        """The part of an operand that lies in the slices `axes`, as a matrix."""
        subscripts, walked = [], []
        for index in element.indices:
            terms, offset = algebra.linear(index)
            along = next((v for v in labels if v in terms), None)
            stride = terms.pop(along) if along else 0
            start = self.out.text(algebra.from_linear(terms, offset))
            if along is None:
                subscripts.append(start)
                continue
            subscripts.append(f"{start if start != '0' else ''}:{f':{stride}' if stride != 1 else ''}")
            walked.append(labels[along])
        if len(set(walked)) < len(walked):
            raise refusal("it multiplies by a diagonal", self.out.span)
        whole = name if set(subscripts) <= {":"} else f"{name}[{', '.join(subscripts)}, ...]"
        turned = ".T" if walked == [*reversed(axes)] else ""
        return f"{whole}{turned}[{', '.join(axis if axis in walked else 'None' for axis in axes)}]"

    def _finish(self, described: Described, shared: bool) -> None:
        out, launch = self.out, described.launch
        if described.kernel.reports:
            assignment, lines = described.receipt
            finish = Line(assignment + f"{described.name}.finish({'' if shared else 'shared=False'})")
            out.add(*(text[out.margin :] for text, _ in render([finish, *lines], out.margin, False)))
        for variable, _ in launch.results:
            out.state.scalars.pop(variable, None)

    def _everywhere(self, described: Described, reason: str = "", extra: Sequence[str] = ()) -> None:
        out, launch = self.out, described.launch
        if reason and launch.dims and out.size > 1:
            message = f"every rank does all of this, on gathered arrays: {reason}"
            out.notes[launch.span.line] = Diagnostic(message, launch.span)
            out.add(f"# Every rank does all of this: {reason}.")
        for array in described.interface.buffers:
            out.gather(array)
        for array in described.interface.buffers:
            if array in effects(launch).writes:
                facts = out.state.arrays[array]
                out.state.arrays[array] = facts and facts._replace(defined=True, replicated=True)
                out.before_writing(array, None)
        space = ", ".join(slice_of([out.text(dim.start), out.text(dim.stop)]) for dim in launch.dims)
        box = f"box[{space}]" if space else "()"
        if extra:
            out.add(
                *Listing(f"{described.name}.run(", [box, *self._arguments(described, extra)], ")").lines(
                    out.margin
                )
            )
        else:
            self._call(described, box)
        self._finish(described, shared=False)

    def graph(self, tasks: Tasks) -> None:
        out, graph = self.out, self._describe(tasks)
        arrays = [*graph.interface.buffers, *(alloc.buffer for alloc in tasks.graph.temporaries)]
        for alloc in tasks.graph.temporaries:
            shape = ", ".join(out.text(algebra.size(extent)) for extent in alloc.shape)
            out.add(f"{safe(alloc.buffer.name)} = np.zeros([{shape}], {alloc.buffer.element.name!r})")
        extra = [safe(array.name) for array in arrays[len(graph.interface.buffers) :]]
        extra += [safe(arrays[slot].name) for slot in graph.kernel.windows]
        given = self._operands(graph)
        way = given and graph.kernel.plan(given[1], given[0]).way
        if isinstance(way, Dealt):  # Every rank has whole arrays here, and so no use for separate tiles.
            way = scheduled(way.planner, {}, way.policy)
        if not isinstance(way, Scheduled):
            self._everywhere(graph, "" if given else "what it touches changes as the program runs", extra)
            return
        after = {
            arrays[slot]: way.nest.facts[slot]._replace(
                layout=layout, defined=True, replicated=False, copies=()
            )
            for slot, layout in way.planner.layouts.items()
        }
        for slot in way.written & way.planner.layouts.keys():
            out.before_writing(arrays[slot], after[arrays[slot]])
        out.exchange("Ranks fetch what their tiles start from.", lambda rank: way.exchanges(rank)[0], arrays)
        names = [safe(array.name) for array in arrays]
        schedule = messages.table(out.constants, "SCHEDULE", _schedules(way, names, out.size))
        run = Listing(f"lambda piece: {graph.name}.run(", ["piece", *self._arguments(graph, extra)], ")")
        out.add(f"# {len(way.plan.tiles)} tiles, scheduled as {way.plan.method}.")
        travelling = [f"{names[slot]}={names[slot]}" for slot in sorted(way.written)]
        out.add(
            *Listing(out.constants.helper("follow") + "(", [schedule, run, *travelling], ")").lines(
                out.margin
            )
        )
        self._finish(graph, shared=True)
        out.exchange("Results go to their owners.", lambda rank: way.exchanges(rank)[1], arrays)
        out.state.arrays |= after


def _purpose(kind: str, arrays: Sequence[Buffer], slots: Sequence[int]) -> str:
    listed = ", ".join(dict.fromkeys(safe(arrays[slot].name) for slot in slots))
    verbs = {"halo": "Fetch what this rank lacks of", "gather": "Every rank needs parts of"}
    return f"{verbs.get(kind, 'Reorganize')} {listed}."


def _boxes(plan: ChainPlan) -> dict[bool, dict[int, list[Slices]]]:
    """The boxes that each rank's program runs, by whether their results count."""
    found: dict[bool, dict[int, list[Slices]]] = defaultdict(lambda: defaultdict(list))
    for rank in range(plan.size):
        for run in (
            op for program in plan.of(rank).programs for op in program.operations if isinstance(op, Run)
        ):
            for row, (callee, box) in zip(run.calls[:, :BOX].tolist(), run.boxes(), strict=True):
                if isinstance(callee.kernel, Kernel):
                    found[not row[DISCARDED]][rank] += messages.slices(box)
    return found


def _schedules(way: Scheduled, names: Sequence[str], size: int) -> list[list[str]]:
    """What a tile writes goes straight to each rank that needs it, with the tile's number as the tag."""
    timetables = [way.timetable.actions(rank, freeing=False) for rank in range(size)]
    wanted = defaultdict(list)
    for rank, timetable in enumerate(timetables):
        for action in timetable:
            if isinstance(action, actions.Unpack):
                wanted[action.message.tile].append((rank, action.message))

    def parcel(verb: str, version: actions.Version, peer: int) -> Iterator[str]:
        for slot, block in version.parcel:
            yield from (
                messages.step(verb, box, names[slot], peer, version.tile) for box in messages.slices(block)
            )

    def steps(action: actions.Action) -> Iterator[str]:
        if isinstance(action, actions.Unpack):
            yield from parcel("receive", action.message, way.timetable.ranks[action.message.tile])
        elif isinstance(action, actions.Run):
            yield f"('run', {messages.literal(next(messages.slices(way.plan.tiles[action.tile].box)))})"
            for rank, version in wanted[action.tile]:
                yield from parcel("send", version, rank)

    return [[entry for action in timetable for entry in steps(action)] for timetable in timetables]


def _number(value: Any) -> str:
    return repr(np.asarray(value).item()).replace("inf", "math.inf")


def _definition(name: str, kernel: Kernel) -> list[str]:
    fields: list[str | Listing] = [repr(kernel.function.symbol)]
    results = [
        f"({f'np.{UFUNCS[op].__name__}' if op in UFUNCS else None}, np.{np.dtype(dtype).type.__name__}"
        f"({_number(identity(op, np.dtype(dtype)))}))"
        for op, dtype in kernel.results
    ]
    if results:
        fields.append(Listing("results=[", results, "]"))
    if kernel.errors:
        fields.append(Listing("errors=[", [f"{builtin(type(e))}({e.args[0]!a})" for e in kernel.errors], "]"))
    return Listing(f"{name} = Kernel(", fields, ")").lines(0)


def builtin(error: type[BaseException]) -> str:
    """The nearest class of exception that Python itself has."""
    return next(base.__name__ for base in error.__mro__ if base.__module__ == "builtins")
