"""The machine profile: a description of a cluster, measured or written by hand, stored as JSON.

Times are in seconds, sizes in bytes and rates per second. The JSON keys are the field names below.
Ranks are numbered node by node in the order of `nodes`, and within a node in the order of its
`processors`.
"""

from __future__ import annotations

import dataclasses
import json
import math
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1
PATTERNS = ("shift", "exchange", "broadcast")

OPTIONAL_RATES = {
    "cache_bandwidth": ("bandwidth", 4),
    "outer_bandwidth": ("bandwidth", 2),
    "serial_flops": ("flops", 1 / 12),
    "matrix_flops": ("flops", 3),
    "divisions": ("flops", 1 / 6),
    "transcendentals": ("flops", 1 / 20),
}

_MAY_BE_ZERO = {"zero": True}


class ProfileError(ValueError):
    """A profile that cannot be read, or that does not fit the job."""

    def render(self) -> str:
        return f"hpfpy: error: {self}"


@dataclass(frozen=True, slots=True)
class Network:
    """The LogGP parameters of a class of link: L, 1/G, o (at each end) and g."""

    latency: float = field(metadata=_MAY_BE_ZERO)
    bandwidth: float
    overhead: float = field(default=0.0, metadata=_MAY_BE_ZERO)
    gap: float = field(default=0.0, metadata=_MAY_BE_ZERO)


@dataclass(frozen=True, slots=True)
class Processor:
    """`count` equal cores of a node, one rank each. Rates are per rank, with all ranks running.

    `caches` holds one rank's share of each level, innermost first. `cache_bandwidth` is for data that
    fit in the second, and `outer_bandwidth` for those in the last. `serial_flops` are operations that
    each wait for the one before, and `matrix_flops` those of BLAS.
    """

    flops: float
    bandwidth: float
    count: int = 1
    caches: tuple[int, ...] = (32 << 10, 1 << 20, 4 << 20)
    cache_bandwidth: float | None = None
    name: str = "cpu"
    outer_bandwidth: float | None = None
    serial_flops: float | None = None
    matrix_flops: float | None = None
    divisions: float | None = None
    transcendentals: float | None = None

    @property
    def outer_working_set(self) -> int:
        """Bytes that fit in the last cache, and not in the second."""
        return 4 * self.caches[:2][-1]

    @property
    def sustained_flops(self) -> float:
        """The rate that plans assume. They know no loop's instructions, and few loops reach `flops`."""
        return min(
            self.flops, *(self.rate(n) / OPTIONAL_RATES[n][1] for n in ("serial_flops", "matrix_flops"))
        )

    def streaming(self, working_set: float) -> float:
        """Bytes moved per second, between the figures measured for each level of the memory."""
        inner, outer = self.caches[:2][-1], self.caches[-1]
        sizes = [inner / 2, self.outer_working_set, max(4 * outer, 8 * inner)]
        times = [1 / self.rate(name) for name in ("cache_bandwidth", "outer_bandwidth", "bandwidth")]
        level = int(working_set > sizes[1])
        share = math.log(max(working_set, sizes[0]) / sizes[level], sizes[level + 1] / sizes[level])
        # The triad that measures them also reads the line that it stores to, which it does not count.
        return 4 / 3 / (times[level] + min(share, 1) * (times[level + 1] - times[level]))

    def rate(self, name: str) -> float:
        """The field `name`, or if it was left out, what is usual beside the other rates."""
        basis, factor = OPTIONAL_RATES.get(name, (name, 1))
        return float(getattr(self, name) or factor * getattr(self, basis))


@dataclass(frozen=True, slots=True)
class Accelerator:
    """`count` equal devices of a node, reached over the network `link`. For planning only."""

    flops: float
    bandwidth: float
    link: str
    count: int = 1
    memory: int | None = None
    name: str = "accelerator"


@dataclass(frozen=True, slots=True)
class Node:
    """`count` equal nodes. `local_network` joins the ranks of one; `network` leads to the others."""

    processors: tuple[Processor, ...]
    local_network: str
    network: str | None = None
    count: int = 1
    memory: int | None = None
    accelerators: tuple[Accelerator, ...] = field(default=(), metadata=_MAY_BE_ZERO)
    name: str = "node"

    @property
    def ranks(self) -> int:
        """The ranks on one node of this type."""
        return sum(processor.count for processor in self.processors)


@dataclass(frozen=True, slots=True)
class Profile:
    """A cluster.

    `exchange_overhead` is the time that Python takes to steer one exchange, and `launch_overhead` to
    queue one kernel. `synchronized` gives, for each of `PATTERNS` whose synchronized form is the
    faster, the message size from which it is.
    A `measured` profile describes the ranks of one job as they were placed, and fits no other size.
    """

    nodes: tuple[Node, ...]
    networks: dict[str, Network]
    name: str = "machine"
    description: str = ""
    measured: bool = False
    exchange_overhead: float = field(default=10e-6, metadata=_MAY_BE_ZERO)
    synchronized: dict[str, int] = field(default_factory=dict, metadata=_MAY_BE_ZERO)
    launch_overhead: float = field(default=2e-6, metadata=_MAY_BE_ZERO)

    @property
    def ranks(self) -> int:
        return sum(node.count * node.ranks for node in self.nodes)


def default(size: int) -> Profile:
    """Typical figures for `size` equal ranks. They are constants, so that all ranks decide alike."""
    node = Node((Processor(flops=8e9, bandwidth=8e9, count=size),), local_network="default")
    link = Network(latency=1e-6, bandwidth=6e9, overhead=0.5e-6, gap=1e-6)
    return Profile((node,), {"default": link}, name="default")


def extended(profile: Profile, size: int) -> Profile:
    """The profile, with each type of node multiplied alike if it has fewer than `size` ranks."""
    factor = -(-size // profile.ranks)
    if factor == 1:
        return profile
    note = f"It has {profile.ranks:,} ranks, so its nodes are taken {factor:,} times over"
    if any(node.network is None for node in profile.nodes):
        note += ", joined by links as fast as those within a node"
    nodes = tuple(
        dataclasses.replace(node, count=node.count * factor, network=node.network or node.local_network)
        for node in profile.nodes
    )
    return dataclasses.replace(profile, nodes=nodes, description=f"{profile.description} {note}.".strip())


def load(path: str | Path) -> Profile:
    """Read a profile. Raises `ProfileError`, naming the file and the field at fault."""
    try:
        return parse(json.loads(Path(path).read_bytes()))
    except OSError as error:
        raise ProfileError(f"{path}: cannot read the machine profile: {error.strerror}") from None
    except ProfileError as error:
        raise ProfileError(f"{path}: {error}") from None
    except ValueError as error:
        raise ProfileError(f"{path}: not valid JSON: {error}") from None


def save(profile: Profile, path: str | Path) -> None:
    def given(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in items if value not in (None, (), "")}

    document = {"version": VERSION, **dataclasses.asdict(profile, dict_factory=given)}
    Path(path).write_text(json.dumps(document, indent=2) + "\n")


def parse(document: object) -> Profile:
    """Check decoded JSON and turn it into a profile."""
    if not isinstance(document, dict):
        raise ProfileError("a machine profile is a JSON object with `version`, `nodes` and `networks`")
    fields = dict(document)
    if "version" not in fields:
        raise ProfileError(f'`version` is missing; add "version": {VERSION}')
    if (version := fields.pop("version")) != VERSION:
        raise ProfileError(f"`version` is {version!r}, but this release reads version {VERSION}")
    profile: Profile = _record(Profile, fields, "")
    _check_references(profile)
    return profile


def _record(kind: Any, value: dict[str, Any], prefix: str) -> Any:
    fields = {item.name: item for item in dataclasses.fields(kind)}
    for key in value:
        if key not in fields:
            raise ProfileError(f"unknown field `{prefix}{key}`; {_suggest(key, list(fields))}")
    for name, item in fields.items():
        if name not in value and item.default is item.default_factory is dataclasses.MISSING:
            raise ProfileError(f"`{prefix}{name}` is missing")
    types = typing.get_type_hints(kind)
    return kind(
        **{k: _value(types[k], v, prefix + k, "zero" in fields[k].metadata) for k, v in value.items()}
    )


def _value(kind: Any, value: Any, where: str, zero: bool) -> Any:
    """Convert JSON to the annotated type `kind`. `zero` admits zeros and empty collections."""

    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise ProfileError(f"`{where}` must be {expected}, not {json.dumps(value)[:60]}")

    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in arguments:
        return None if value is None else _value(arguments[0], value, where, zero)
    if origin is tuple:
        require(isinstance(value, list) and (zero or bool(value)), "a list" if zero else "a non-empty list")
        return tuple(_value(arguments[0], item, f"{where}[{k}]", zero) for k, item in enumerate(value))
    if origin is dict:
        require(isinstance(value, dict), "an object")
        return {key: _value(arguments[1], item, f"{where}.{key}", zero) for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        require(isinstance(value, dict), "an object")
        return _record(kind, value, where + ".")
    if kind in (str, bool):
        require(isinstance(value, kind), "a string" if kind is str else "true or false")
        return value
    expected = f"a {'non-negative' if zero else 'positive'} {'integer' if kind is int else 'number'}"
    require(type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value), expected)
    require((value >= 0 if zero else value > 0) and (kind is float or value == int(value)), expected)
    return kind(value)


def _check_references(profile: Profile) -> None:
    several = sum(node.count for node in profile.nodes) > 1
    for k, node in enumerate(profile.nodes):
        if several and node.network is None:
            raise ProfileError(f"`nodes[{k}].network` is missing; it names the link to the other nodes")
        links = {"local_network": node.local_network, "network": node.network}
        links |= {f"accelerators[{j}].link": device.link for j, device in enumerate(node.accelerators)}
        for key, name in links.items():
            if name is not None and name not in profile.networks:
                hint = _suggest(name, list(profile.networks))
                raise ProfileError(f"`nodes[{k}].{key}` is `{name}`, which is not in `networks`; {hint}")
    for pattern in profile.synchronized:
        if pattern not in PATTERNS:
            raise ProfileError(f"unknown field `synchronized.{pattern}`; {_suggest(pattern, list(PATTERNS))}")


def _suggest(word: str, known: list[str]) -> str:
    import difflib

    if close := difflib.get_close_matches(word, known, n=1):
        return f"did you mean `{close[0]}`?"
    return "expected one of: " + ", ".join(known)
