import numpy as np

times, weights = np.linspace(0, 1, 40), np.arange(90.0).reshape(45, 2)
u = np.linspace(1, 2, 3000)
for k, (t, pair) in enumerate(zip(times, weights), 3):
    u = 0.5 * u + t * pair[1]
    if k % 7 == 0:
        times[k - 2] = -1  # The loop has yet to come to it.
        print(k, t, pair, type(t), np.shares_memory(pair, weights), u[5])
print(k, t, pair, u[7])
for row in weights:
    row *= 2
    u += row[0]
    if row[0] % 24 == 0:
        print(row, u[0])
for n, letter in enumerate(zip(times, "abc")):
    print(n, letter)
pairs = zip(times, times[1:])
for a, b in pairs:
    u += a - b
    if b > 0.2:
        break
print(next(pairs), u[0], weights.sum())
layers = [np.full(3000, 1.0 + k) for k in range(3)]
picks = [5, 9, 2, 11, 7, 8]
for step in range(4):
    for k in range(len(layers)):
        layers[k] = layers[k] + layers[k - 1]
    picks.append(step)
    u[picks] += layers[0][picks]
print([float(layer[0]) for layer in layers], u[:12])
