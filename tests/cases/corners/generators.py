import numpy as np
import asyncio, itertools
def evolve(u):
    gain = 1.0
    try:
        while True:
            u[1:-1] += 0.2 * gain * (u[2:] - 2 * u[1:-1] + u[:-2])
            try:
                gain = (yield u) or gain
            except KeyError:
                u *= 0.5
    finally:
        print("closed", round(u.sum(), 8))
a = np.cos(np.arange(3000) * 0.3)
g = evolve(a)
for i, frame in enumerate(itertools.islice(g, 30)):
    frame[i] += 1
print(g.send(0.5) is a, round(g.throw(KeyError())[9], 8))
g.close()
lazy = (round((a * k).sum(), 8) for k in range(1, 4))
for _ in range(20):
    a = a + 0.1
print(list(lazy))
async def work(c):
    for _ in range(20):
        a[:] = a * 0.9 + c
        await asyncio.sleep(0)
async def main():
    await asyncio.gather(work(1), work(-2))
asyncio.run(main())
print(round(a.mean(), 8))
