"""Everything that a stretch can assign: variables, attributes and items, each at its own location."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from hpfpy.frontend.lowering.joins import holds, narrow
from hpfpy.frontend.lowering.reading import Reader
from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Ref, Retry, Scalar, Unsupported, Unsure, Value
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Var

clock = count()


@dataclass(eq=False)
class Owner:
    """A frame, or a list or dict that the stretch makes.

    `born` tells which branches and loops it is older than.
    """

    born: int = field(default_factory=lambda: next(clock), kw_only=True)


class Location(NamedTuple):
    """`owner` is an `Owner`, or the slot of an object of Python's."""

    owner: Hashable
    key: Any

    def is_older(self, time: int) -> bool:
        return not isinstance(self.owner, Owner) or self.owner.born < time


class Source(NamedTuple):
    """How a location of Python's is read: see `Reader.value`."""

    how: str
    key: Any
    of: int | None
    steady: bool = False

    @property
    def is_assigned(self) -> bool:
        """Whether a new value goes back to Python. The end of a list changes by itself, as it grows."""
        return self.how not in ("last", "size")


Env = dict[Location, Value]


class Memory:
    """`env` has what was assigned on the path being lowered. Any other location in `sources` is read from
    Python when it is first needed. `cells` are the variables that the loops now open assign in place."""

    def __init__(self, build: Builder, reader: Reader) -> None:
        self.build, self.reader = build, reader
        self.env: Env = {}
        self.cells: dict[Location, Scalar] = {}
        self.sources: dict[Location, Source] = {}
        self.initial: dict[Location, Value | None] = {}
        self.written: dict[Location, int] = {}
        #: In the order in which Python would add them, each with those that are certainly there by then.
        self.added: dict[Location, set[Location]] = {}
        self.position = 0

    def outside(self, holder: Ref, how: str, key: Any, steady: bool = False) -> Location:
        self.sources.setdefault(
            location := Location(holder.identity, key), Source(how, key, holder.read, steady)
        )
        return location

    def first(self, location: Location) -> Value | None:
        """What the location holds when the stretch starts."""
        if location not in self.initial and location in self.sources:
            how, key, of, steady = self.sources[location]
            self.initial[location] = self.reader.value(how, key, of, hint(location), steady)
        return self.initial.get(location)

    def get(self, location: Location) -> Value | None:
        value = self.env.get(location) or self.first(location)
        if isinstance(value, Unsure) and not self.is_read(location) and self.first(location) is not None:
            raise Retry(("read", location.key))
        return value

    def is_read(self, location: Location) -> bool:
        """Whether paths that assign nothing count as holding the first value, rather than as leaving it
        be."""
        return ("read", location.key) in self.build.hosted or location not in self.sources

    def bind(self, location: Location, value: Value) -> None:
        """Assign: in place if a loop carries the location, so that reductions keep their shape."""
        build, cell = self.build, self.cells.get(location)
        if location in self.sources:
            self.written[location] = self.position
            self._keep_order(location)
        if cell and isinstance(value, Scalar) and set(value.types) <= set(cell.types):
            if not holds(cell, value):
                assert isinstance(cell.expr, Var)
                scalars.require_exact(build, value, cell.expr.type)
                tag = value.tagged if value.tagged == cell.tag else build.let(value.tagged, "tag")
                build.assign(cell.expr, algebra.cast(value.expr, cell.expr.type))
                if isinstance(cell.tag, Var):
                    build.assign(cell.tag, tag)
                build.effects += not build.in_prelude
            self.env[location] = narrow(cell, [value])
        else:
            self.env[location] = build.settle(value, hint(location))

    def _keep_order(self, location: Location) -> None:
        """An exit stores items and attributes in one order, which must be that of their first stores."""
        how, key, of, _ = self.sources[location]
        if how not in ("item", "attribute", "global") or self._is_sure(location):
            return
        siblings = [at for at in self.added if at.owner == location.owner]
        earlier = set(filter(self._is_sure, siblings))
        self.added[location] = self.added.get(location, earlier) & earlier
        later = siblings[siblings.index(location) + 1 :] if location in siblings and how != "global" else []
        rivals = [at.key for at in later if at in self.env and location not in self.added[at]]
        assert of is not None
        if (
            rivals
            and not self.reader.ask("has", of, key)
            and not all(self.reader.ask("has", of, k) for k in rivals)
        ):
            raise Unsupported("keys are added in an order that only the run tells")

    def _is_sure(self, location: Location) -> bool:
        return location in self.env and not isinstance(self.env[location], Unsure)

    def in_order(self, owner: Hashable) -> list[Location]:
        """Those of an owner's locations that have been assigned, in the order of their first stores."""
        return [at for at in self.added if at.owner == owner and at in self.env]


def hint(location: Location) -> str:
    """A name for what it holds."""
    key = location.key
    return (
        key.rpartition(".")[2].rstrip("0123456789" * key.startswith(".")) if isinstance(key, str) else "item"
    )
