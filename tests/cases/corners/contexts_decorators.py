import numpy as np
import contextlib, functools, io
@contextlib.contextmanager
def rollback(a):
    saved = a.copy()
    try:
        yield a
    except ValueError:
        a[...] = saved
def counted(fn):
    @functools.wraps(fn)
    def inner(*a, **k):
        inner.n += 1
        return fn(*a, **k)
    inner.n = 0
    return inner
@functools.lru_cache(None)
def table(n):
    return np.linspace(0, 1, n)
@counted
def step(u, *, dt=0.1):
    "one step"
    u += dt * table(len(u))
    table(len(u))[-1] += 0.01
u = np.zeros(3000)
with contextlib.redirect_stdout(io.StringIO()) as buf:
    for i in range(40):
        with rollback(u) as v:
            step(v)
            print(round(u[-1], 8))
            if i % 3 == 0:
                raise ValueError
print(step.n, step.__name__, step.__doc__, table.cache_info(), buf.getvalue().split()[-4:])
print(round(u.sum(), 8))
