import numpy as np
import atexit, sys
u = np.zeros(3000)
atexit.register(lambda: print("global at exit", round(u.sum(), 8), i))
atexit.register(lambda a: print("original at exit", round(a.sum(), 8)), u)
try:
    for i in range(30):
        u += 0.5
        if i == 20:
            sys.exit("caught")
except SystemExit as e:
    print(e.code, u[0])
try:
    for i in range(100):
        u = u * 1.05 + 1
        if u.mean() > 200:
            print("diverged", end=" ")
            sys.exit(3)
finally:
    u[0] = -1
    print("finally")
print("unreachable")
