"""The runtime's arithmetic on positions never loses an element that the real subscript names."""

import itertools
import random
from types import SimpleNamespace

from hpfpy_runtime.describe.footprint import Index, Read
from hpfpy_runtime.describe.references import normalize

LENGTH = 40
FORMS = ("{} + {}", "{} - {}", "{} + {k}", "{k} - {}", "{k} * {}", "{} // {k}", "{} % {k}", "-{}")


def subscript(chance, depth):
    if not depth:
        return chance.choice("ij")
    parts = (f"({subscript(chance, chance.randrange(depth))})" for _ in range(2))
    return chance.choice(FORMS).format(*parts, k=chance.randint(1, 7))


def test_the_image_of_a_box_holds_every_element_that_its_positions_name():
    chance, space, facts = random.Random(0), (range(9), range(2, 6)), {0: SimpleNamespace(shape=(LENGTH,))}
    for _ in range(3000):
        text = subscript(chance, 4)
        access = Read(0, eval(text, {"i": Index(0), "j": Index(1)}))
        box = [axis[(first := chance.randrange(3)) : first + 2] for axis in space]
        named = {eval(text, {"i": i, "j": j}) for i, j in itertools.product(*box)} & set(range(LENGTH))
        images = (r.image([[axis] for axis in box]) for r in normalize([access], space, [0], facts))
        assert named <= {k for image in images for (elements,) in image for k in elements}, (text, box)
