"""Machine profiles and the cost model."""

import itertools
import json
import random

import pytest

from hpfpy_runtime.machine import cost, profile
from hpfpy_runtime.machine.cost import Machine, Step
from hpfpy_runtime.machine.profile import Network, Node, Processor, Profile, ProfileError


def document():
    return {
        "version": 1,
        "networks": {
            "shared": {"latency": 1e-6, "bandwidth": 1e10},
            "ethernet": {"latency": 1e-4, "bandwidth": 1e8, "overhead": 1e-5, "gap": 3e-5},
        },
        "exchange_overhead": 0,
        "nodes": [
            {
                "count": 2,
                "local_network": "shared",
                "network": "ethernet",
                "processors": [
                    {"flops": 4e9, "bandwidth": 1e9, "count": 2},
                    {"flops": 1e9, "bandwidth": 1e9},
                ],
            }
        ],
    }


def test_profile_survives_saving(tmp_path):
    original = profile.parse(document())
    profile.save(original, tmp_path / "m.json")
    assert profile.load(tmp_path / "m.json") == original


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("version"), "`version` is missing"),
        (lambda d: d.update(version=2), "`version` is 2"),
        (lambda d: d.update(nodes=[]), "`nodes` must be a non-empty list"),
        (lambda d: d["nodes"][0].update(count=1.5), "`nodes[0].count` must be a positive integer"),
        (lambda d: d["nodes"][0].update(cuont=1), "`nodes[0].cuont`; did you mean `count`?"),
        (lambda d: d["nodes"][0].pop("network"), "`nodes[0].network` is missing"),
        (lambda d: d["nodes"][0].update(network="ether"), "`nodes[0].network` is `ether`"),
        (lambda d: d["nodes"][0]["processors"][1].pop("flops"), "`nodes[0].processors[1].flops` is missing"),
        (lambda d: d["networks"]["shared"].update(bandwidth=0), "`networks.shared.bandwidth` must be a pos"),
        (lambda d: d["networks"]["shared"].update(latency="1 us"), "`networks.shared.latency` must be"),
        (lambda d: d.update(synchronized={"shfit": 0}), "did you mean `shift`?"),
    ],
)
def test_wrong_field_is_named(tmp_path, spoil, message):
    spoiled = document()
    spoil(spoiled)
    (tmp_path / "m.json").write_text(json.dumps(spoiled))
    with pytest.raises(ProfileError) as caught:
        profile.load(tmp_path / "m.json")
    assert message in str(caught.value) and "m.json" in str(caught.value)


def test_current_reads_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("HPFPY_MACHINE", raising=False)
    assert cost.current(7).uniform
    for name, measured in ("paper", False), ("measured", True):
        (tmp_path / name).write_text(json.dumps(document() | {"measured": measured}))
        monkeypatch.setenv("HPFPY_MACHINE", str(tmp_path / name))
        assert cost.current(6).weights() == (1, 1, 0.25, 1, 1, 0.25)
        with pytest.raises(ProfileError, match="6 ranks, which does not fit this job of 7"):
            cost.current(7)
    with pytest.raises(ProfileError, match="does not fit this job of 4"):
        cost.current(4)
    monkeypatch.setenv("HPFPY_MACHINE", str(tmp_path / "paper"))
    assert cost.current(4).weights() == (1, 1, 0.25, 1)


def test_times_follow_loggp_and_the_roofline():
    machine = Machine(profile.parse(document()))
    assert [machine.node_of(rank) for rank in range(6)] == [0, 0, 0, 1, 1, 1]
    assert machine.message_time(1e6, 0, 2) == pytest.approx(1e-6 + 1e-4)
    assert machine.message_time(1e6, 2, 3) == pytest.approx(1.2e-4 + 1e-2)
    assert machine.exchange_time(3, 1e6) == pytest.approx(1.2e-4 + 6e-5 + 1e-2)
    assert machine.collective_time("allreduce", 0) == pytest.approx(3 * 1.2e-4)
    assert machine.compute_time(8e9, 1e9, rank=0) == 2
    assert machine.compute_time(8e9, 3e9, rank=0) == 3
    assert machine.compute_time(8e9, 3e9, rank=0, working_set=1000) == 2
    assert machine.compute_time(8e9, 3e9) == 8


@pytest.mark.parametrize(
    ("latencies", "sizes", "time"),
    [((1, 1, 1), (58, 28, 14), 15.5), ((1, 1, 8), (62, 30, 8), 16.5), ((1, 1, 20), (67, 33, 0), 17.75)],
)
def test_blocks_finish_together_and_a_distant_rank_gets_nothing(latencies, sizes, time):
    nodes = tuple(Node((Processor(rate, 1),), str(k), str(k)) for k, rate in enumerate((4, 2, 1)))
    networks = {str(k): Network(latency, 1) for k, latency in enumerate(latencies)}
    machine = Machine(Profile(nodes, networks, exchange_overhead=0))
    assert machine.split(100, Step(messages=1)) == sizes
    assert machine.balance(100, Step(messages=1))[0] == time


def random_machine(rng):
    def node():
        processors = [Processor(rng.randint(1, 6), 1, rng.randint(1, 2)) for _ in range(rng.randint(1, 2))]
        return Node(tuple(processors), "local", rng.choice(["near", "far"]), count=rng.randint(1, 2))

    local, near, far = sorted(rng.uniform(0, 2) ** 2 for _ in range(3))
    networks = {"local": Network(local, 1), "near": Network(near, 1), "far": Network(far, 1)}
    described = Profile((node(), node()), networks, exchange_overhead=0)
    places = [
        (processor.flops, (k, copy), node.network)
        for k, node in enumerate(described.nodes)
        for copy in range(node.count)
        for processor in node.processors
        for _ in range(processor.count)
    ]
    size = min(described.ranks, rng.randint(2, 4))
    return Machine(described, size), places[:size]


def finishing_time(sizes, places, networks):
    active = [(rows, *place) for rows, place in zip(sizes, places, strict=True) if rows]
    one_node = len({node for _, _, node, _ in active}) == 1
    return max(
        rows / rate + (len(active) > 1) * networks["local" if one_node else network].latency
        for rows, rate, _, network in active
    )


def test_splits_match_exhaustive_search():
    rng = random.Random(0)
    for _ in range(150):
        machine, places = random_machine(rng)
        extent = rng.randint(1, 9)
        every = [s for s in itertools.product(range(extent + 1), repeat=machine.size) if sum(s) == extent]
        best = min(finishing_time(sizes, places, machine.profile.networks) for sizes in every)
        sizes = machine.split(extent, Step(messages=1))
        assert sum(sizes) == extent
        assert finishing_time(sizes, places, machine.profile.networks) == pytest.approx(best)


def test_a_large_machine_is_a_few_groups():
    described = document()
    described["nodes"][0]["count"] = 40_000
    machine = Machine(profile.parse(described), 100_000)
    sizes = machine.split(10**9 + 7)
    assert len(machine.groups) == 3 and sum(sizes) == 10**9 + 7
    assert sizes[0] / sizes[2] == pytest.approx(4, rel=1e-3)


def test_plans_assume_no_more_than_the_other_rates_allow():
    def seconds(**rates):
        node = Node((Processor(flops=24e9, bandwidth=8e9, **rates),), local_network="link")
        return Machine(Profile((node,), {"link": Network(1e-6, 1e9)})).compute_time(24e9)

    assert seconds() == pytest.approx(1)
    assert seconds(matrix_flops=36e9) == pytest.approx(2)
    assert seconds(matrix_flops=36e9, serial_flops=0.5e9) == pytest.approx(4)
