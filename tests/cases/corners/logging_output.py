import numpy as np
import builtins, logging, logging.handlers, os, sys
out = logging.StreamHandler(sys.stdout)
out.setFormatter(logging.Formatter("%(module)s.%(funcName)s:%(lineno)d %(message)s"))
mem = logging.handlers.MemoryHandler(3, target=out)
log = logging.getLogger("sim"); log.addHandler(mem); log.setLevel("INFO")
np.set_printoptions(precision=8, threshold=5, edgeitems=2)
def run(u):
    for i in range(40):
        u += 0.125
        if i % 10 == 0:
            log.info("step %d %s", i, u)
u = np.zeros(3000); run(u)
for i in range(20):
    u *= 1.5
    if i % 7 == 0:
        print("py", i, end=" ", flush=True)
        os.write(1, b"raw %d\n" % u[0])
real = print
def noisy(*a):
    u[0] = 0
    real("*", *a)
builtins.print = noisy
for i in range(20):
    u = u * 0.5 + 1
    if i % 9 == 0:
        print(round(u[0], 8))
real(f"{u[0]=:.8f}")
