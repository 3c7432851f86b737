import numpy as np
def best(letters, texts):
    n, m = texts.shape
    slope = 2 * np.arange(m + 1)
    table, gaps, top = np.zeros((n, m + 1), int), np.full((n, m), -99), np.zeros(n, int)
    for letter in letters:
        gaps = np.maximum(gaps, table[:, 1:] - 5) - 2
        table[:, 1:] = np.maximum(np.maximum(table[:, :-1] + np.where(texts == letter, 2, -3), gaps), 0)
        run = np.maximum.accumulate(table + slope, axis=1)[:, :-1] - slope[1:] - 5
        table[:, 1:] = np.maximum(table[:, 1:], run)
        top = np.maximum(top, table.max(axis=1))
    return top
def main():
    rng = np.random.default_rng(5)
    print(best(rng.choice(4, 200), rng.choice(4, (3000, 400))).sum())
main()
