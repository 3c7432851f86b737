"""Choosing a way to run a tiled nest, and the rank programs of those that look at every tile."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import cached_property

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.exchange import Exchange, Message, Parcels, messages_of
from hpfpy_runtime.describe.nest import Nest, Tile
from hpfpy_runtime.job.world import flag
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.tasks import actions, planning, wavefront
from hpfpy_runtime.plan.tasks.actions import FIRST_TAG, Timetable
from hpfpy_runtime.plan.tasks.dealing import Dealt
from hpfpy_runtime.plan.tasks.lattice import Misaligned
from hpfpy_runtime.plan.tasks.planning import Plan, Planner
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import Callee, Program

PLANNING_SECONDS = 1e-3
"""A nest that takes less than this is not worth scheduling."""

LEAST_DEALT, MOST_SCHEDULED = 4, 16
"""A lattice is tried from this many ranks on, and beyond this many nothing else is."""

LISTING_GAIN = 0.1
"""On equal ranks, scheduling every tile seldom saves more than this share of a lattice's time."""

SURELY_SHARED = 1.0
"""Seconds of work that a lattice does sooner than one rank, with no need to weigh it."""

MAX_SENDING_BYTES = 16 << 20
"""With more than this under way, a rank waits for its oldest messages to leave."""


def choose(nest: Nest, policy: Policy) -> Way:
    machine, forced = policy.machine, policy.force_parallel
    whole = nest.tile(nest.space) if all(nest.space) else None
    serial = Everywhere(nest, whole, policy)
    if whole is None or policy.size == 1 or not whole.touches:
        return serial
    if any(nest.facts[slot].serial for slot in serial.written):
        return serial  # Python holds these arrays, on every rank.
    if serial.estimates["serial"] < PLANNING_SECONDS and not forced:
        return serial
    planner = Planner(nest, whole, machine, forced)
    estimates, dealt = serial.estimates, _dealt(planner, serial.estimates, policy)
    if dealt and policy.size > MOST_SCHEDULED:
        if forced or planner.seconds > SURELY_SHARED:
            return dealt
        estimates[dealt.method] = dealt.seconds
        return dealt if dealt.seconds < estimates["serial"] else serial
    if dealt and machine.uniform and not forced and planner.listing_seconds > LISTING_GAIN * dealt.seconds:
        estimates[dealt.method] = dealt.seconds
        estimates["serial"] += min(serial.refined() - serial.seconds, 0)
        return dealt if dealt.seconds < estimates["serial"] else serial
    way: Scheduled | Dealt = (found := scheduled(planner, estimates, policy))
    if dealt:
        estimates[dealt.method] = dealt.seconds
        way = dealt if dealt.seconds < found.seconds else found
    # The work of a triangle is known better tile by tile than from the box around it.
    work = found.plan.work - planning.TASK_SECONDS * len(found.plan.tiles)
    estimates["serial"] += min(work - planner.seconds, 0)
    return serial if estimates["serial"] <= way.seconds and not forced else way


def scheduled(planner: Planner, estimates: dict[str, float], policy: Policy) -> Scheduled:
    """The best schedule of a listed graph. The times of all that were tried are added to `estimates`."""
    plans = list(planner.plans())
    estimates |= {plan.method: plan.seconds for plan in plans}
    return Scheduled(planner, min(plans, key=lambda plan: plan.seconds), estimates, policy)


def _dealt(planner: Planner, estimates: dict[str, float], policy: Policy) -> Dealt | None:
    if policy.size < LEAST_DEALT or flag("HPFPY_OWNER_COMPUTES"):
        return None
    try:
        return Dealt(planner, estimates, policy)
    except Misaligned:
        return None


def _callee(nest: Nest) -> Callee:
    return Callee(nest.kernel, nest.slots, len(nest.space))


class Everywhere:
    """Every rank runs the `whole` nest, once the arrays in `slots` are whole."""

    def __init__(self, nest: Nest, whole: Tile | None, policy: Policy) -> None:
        self.nest, self.whole, self.policy, machine = nest, whole, policy, policy.machine
        self.slots = sorted({touch.slot for touch in whole.touches}) if whole else []
        self.written = {touch.slot for touch in whole.touches if touch.writes} if whole else set()
        self.seconds = planning.seconds(nest, whole, machine) if whole else 0.0
        gathered = [
            nest.facts[slot].nbytes for slot in self.slots if nest.facts[slot].home and machine.size > 1
        ]
        gathering = sum(machine.collective_time("allgather", 2 * nbytes) for nbytes in gathered)
        self.estimates = {"serial": self.seconds + gathering}

    def refined(self) -> float:
        """Its seconds, from the work in the nest rather than in the box around it."""
        if self.whole is None:
            return 0.0
        exact = self.whole._replace(operations=self.nest.operations())
        return planning.seconds(self.nest, exact, self.policy.machine)

    def program(self, rank: int) -> Program:
        nest = self.nest
        builder = Builder(rank, self.policy.size, nest.facts, [nest.kernel])
        for slot in self.slots:
            builder.reserve(slot, [boxes.whole(nest.facts[slot].shape)], padded=True)
        if self.whole is not None:
            builder.add(wavefront.run(self.policy, nest, _callee(nest), self.whole))
        return builder.program()


class Scheduled:
    """Ranks fetch what their tiles start from, follow the schedule, and return results to the owners."""

    def __init__(self, planner: Planner, plan: Plan, estimates: dict[str, float], policy: Policy) -> None:
        self.planner, self.plan, self.estimates, self.policy = planner, plan, estimates, policy
        self.nest, self.written, self.seconds = planner.nest, plan.flow.written, plan.seconds

    @cached_property
    def timetable(self) -> Timetable:
        return Timetable(self.plan, self.nest.facts, self.planner.layouts, self.policy.size)

    def exchanges(self, rank: int) -> tuple[Exchange, Exchange]:
        """A rank's part in fetching and in returning."""
        return self._exchange(self.timetable.fetches, rank), self._exchange(self.timetable.returns, rank)

    def _exchange(self, by_sender: list[Parcels], rank: int) -> Exchange:
        receives = {sender: parcels[rank] for sender, parcels in enumerate(by_sender) if rank in parcels}
        dtypes = [facts.dtype for facts in self.nest.facts]
        return Exchange(rank, self.policy.size, dtypes, by_sender[rank], receives)

    def program(self, rank: int) -> Program:
        builder = Builder(rank, self.policy.size, self.nest.facts, [self.nest.kernel])
        for slot, wanted in self._room(rank).items():
            builder.reserve(slot, wanted, padded=True)
        fetching, returning = self.exchanges(rank)
        builder.exchange(fetching)
        self._follow(builder)
        builder.exchange(returning)
        if self.nest.kernel.reports:
            builder.add(ops.Reduce())
        return builder.program()

    def _room(self, rank: int) -> dict[int, list[Box]]:
        room: dict[int, list[Box]] = defaultdict(list)
        for slot, block in self.timetable.touched(rank):
            room[slot].append(block)
        for slot, facts in enumerate(self.nest.facts):
            if slot not in self.plan.flow.arrays and facts.volume:
                room[slot].append(boxes.whole(facts.shape))
            elif slot in self.planner.layouts and boxes.volume(
                owned := self.planner.layouts[slot].owned(rank)
            ):
                room[slot].append(owned)
        return room

    def _follow(self, builder: Builder) -> None:
        """A receive is posted before its send, by the timetable, so waiting for a send cannot deadlock.

        A rank gets at most one version from a tile, whose messages keep their order under the tile's own tag.
        """
        stagings: dict[int, list[int]] = {}
        sending: deque[int] = deque()
        passed: set[int] = set()
        for action in self.timetable.actions(builder.rank):
            match action:
                case actions.Run(tile):
                    builder.add(
                        wavefront.run(self.policy, self.nest, _callee(self.nest), self.plan.tiles[tile])
                    )
                case actions.Post(version, peer):
                    stagings[version.tile] = []
                    for message in self._messages(version, peer):
                        stagings[version.tile].append(staging := builder.staging(message.length))
                        builder.add(ops.Receive(message, staging, FIRST_TAG + version.tile))
                case actions.Unpack(version):
                    parts = stagings[version.tile]
                    if version.tile not in passed:  # Else it has arrived, and has been passed on.
                        builder.add(ops.Wait(tuple(parts)))
                    builder.add(*map(ops.Unpack, self._messages(version, builder.rank), parts))
                case actions.Send(version, peers) | actions.Forward(version, peers):
                    while sending and sum(builder.stagings[k] for k in sending) > MAX_SENDING_BYTES:
                        builder.add(ops.Wait((sending.popleft(),)))
                    if isinstance(action, actions.Send):
                        parts = [builder.pack(message) for message in self._messages(version, builder.rank)]
                    else:
                        builder.add(ops.Wait(tuple(parts := stagings[version.tile])))
                        passed.add(version.tile)
                    tag = FIRST_TAG + version.tile
                    builder.add(*(ops.Send(staging, peer, tag) for peer in peers for staging in parts))
                    sending += parts
                case actions.Free(slot, rows):
                    builder.add(ops.Free(slot, rows))
        if sending:
            builder.add(ops.Wait(tuple(sending)))

    def _messages(self, version: actions.Version, peer: int) -> list[Message]:
        return messages_of(peer, list(version.parcel), [facts.dtype for facts in self.nest.facts])


Way = Everywhere | Scheduled | Dealt
