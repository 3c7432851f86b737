import numpy as np
import multiprocessing as mp
G = np.linspace(0, 1, 3000)
def work(k):
    v = G.copy()
    for _ in range(20):
        v = np.sqrt(v + k)
    return round(float(v.sum() + G.sum()), 8)
def child(raw):
    s = np.frombuffer(raw)
    for _ in range(20):
        s += G
if __name__ == "__main__":
    for _ in range(30):
        G += 0.01 * np.cos(G)
    fork = mp.get_context("fork")
    with fork.Pool(2) as p:
        print(p.map(work, range(3)), flush=True)
    raw = fork.RawArray("d", 3000); shared = np.frombuffer(raw)
    for i in range(3):
        shared *= 0.5
        p = fork.Process(target=child, args=(raw,)); p.start(); p.join()
        shared += 1
    print(round(shared.sum(), 8), p.exitcode)
    with mp.get_context("spawn").Pool(1) as p:
        print(p.apply(work, (1,)))
