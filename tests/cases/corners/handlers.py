"""A handler sees how far a loop got, a finalizer sees current values, and a failed store stores nothing."""
import numpy as np

a, b = np.zeros(300), np.ones(300)
try:
    for i in range(100):
        a += b
        b[i * 70] = a[i] * 2
        b *= 0.5
except IndexError:
    print(i, a.sum(), b.sum())


class Owner:
    def __init__(self, array):
        self.array = array

    def __del__(self):
        print("last seen", self.array.sum())


owner = Owner(b)
for i in range(30):
    b += 1
del owner
b.resize(400)
print(b.shape, b.sum())
