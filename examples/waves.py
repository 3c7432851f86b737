import numpy as np

x = np.linspace(-1, 1, 2000)
u = np.exp(-200 * (x[:, None] ** 2 + x**2))
old = u.copy()
for step in range(500):
    new = 2 * u - old
    new[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    old, u = u, new
    if step % 100 == 0:
        print(step, np.abs(u).max())
