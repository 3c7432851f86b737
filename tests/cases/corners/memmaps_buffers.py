import numpy as np
import ctypes, os, struct, zlib
m = np.memmap("field.bin", float, "w+", shape=(3000,))
other = np.memmap("field.bin", float, "r", shape=(3000,))
plain, s = np.asarray(m), 0.0
for i in range(30):
    plain += 0.5 * i
    s += other[7]
m.flush()
print(s, np.fromfile("field.bin").sum(), type(m * 2).__name__)
os.remove("field.bin")
raw = bytearray(24000); a = np.frombuffer(raw)
for i in range(30):
    a += 1
    struct.pack_into("d", raw, 8 * i, -1.0)
    a *= 0.5
print(round(a.sum(), 8), zlib.crc32(raw))
b = np.zeros(3000); mv, addr = memoryview(b), b.ctypes.data
ptr = ctypes.cast(addr, ctypes.POINTER(ctypes.c_double))
for i in range(30):
    b += 2
    ptr[i] = mv[i + 1] * 3
print(b.sum(), b.ctypes.data == addr)
big = np.arange(3000, dtype=">f8")
for i in range(20):
    big += b
print(big.dtype.str, zlib.crc32(big.tobytes()))
