"""Loops that draw one number at a time, and collect numbers and arrays in lists."""

import numpy as np

np.random.seed(1)
spins, moves = np.ones((6, 6), int), []
for _ in range(40):
    i, j = np.random.randint(6), np.random.randint(0, 6)
    if spins[i, j] * spins[i - 1, j] < 0 or np.random.rand() < 0.3:
        spins[i, j] *= np.random.choice([-1, 1])
    moves.append((i, np.random.normal(1, 2) > 0))
print(spins, moves, repr(j), np.random.random())

for rng in (np.random.default_rng(2), np.random.Generator(np.random.Philox(2))):
    x, kept, t = np.arange(12.0), [], 0.0
    while len(x):
        t += rng.exponential(2.0) + rng.uniform(0, 1)
        pick, place = rng.integers(3), rng.choice(4)
        leaves = rng.random(len(x)) < 0.3
        kept.append((x[leaves], np.outer(x[:2], x[:3]).T + pick))
        x = x[~leaves] + rng.integers(len(x))
    print(kept, kept[0][1].flags.f_contiguous, repr(pick), repr(place), t, rng.random())

state, states = np.zeros(3), []
for k in range(4):
    state = state + k
    states.append(state)
state += 1
print(states)

chances = np.array([[0.5, 0.5, 0.0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])
for rng in (np.random.default_rng(5), np.random.RandomState(5)):
    place, visits = 0, np.zeros(3)
    for _ in range(40):
        place = rng.choice(3, p=chances[place])
        step, count = rng.choice(visits + 1, p=[0.2, 0.3, 0.5]), rng.binomial(9, 0.3)
        visits[place] += step + count + rng.geometric(0.5)
    print(visits, repr(place), repr(step), repr(count), rng.random())

rng, well, total = np.random.default_rng(6), np.full((2, 3), 40), 0.0
try:
    for k in range(30):
        well = well - rng.binomial(well, [0.1, 0.0, 0.7]) + np.random.poisson(k, (2, 3))
        claims = rng.lognormal(sigma=0.5, size=rng.negative_binomial(2, 0.5))
        total += claims.sum() + rng.integers(-k, 3) + np.random.randint(k + 1) + rng.gamma(25 - k, 2)
except ValueError:
    print(rng.random(), np.random.random())
for k in range(9):
    well += rng.binomial(well, k / 8)
    pick, total = rng.integers(2**60 + k), rng.beta(1 + k, 2) + rng.lognormal(0, np.nan if k == 8 else 1)
print(well.shape, repr(pick), total, rng.random())
