from __main__ import u

print(u.sum())
