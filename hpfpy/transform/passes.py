"""The loop optimizations that come before regions are formed, in their order."""

from hpfpy.analysis.aliases import Aliases, find_aliases
from hpfpy.analysis.parallel import mark_independent
from hpfpy.analysis.scalars import recognize_updates
from hpfpy.ir.nodes import Block, Buffer, Function, Place
from hpfpy.ir.walk import statements
from hpfpy.transform.cleanup import clean
from hpfpy.transform.flattening import cancel_divisions
from hpfpy.transform.fourier import batch_transforms, transform_in_place
from hpfpy.transform.fusion import fuse
from hpfpy.transform.groups import reduce_by_group
from hpfpy.transform.hoisting import hoist_invariants
from hpfpy.transform.interchange import interchange, roll_batches, roll_dear
from hpfpy.transform.numbering import lift_checks, number_values
from hpfpy.transform.reuse import update_in_place
from hpfpy.transform.snapshots import snapshot_slices
from hpfpy.transform.sweeps import fuse_sweeps
from hpfpy.transform.temporaries import contract_temporaries, substitute_temporaries


def optimize_loops(function: Function, body: Block, aliases: Aliases, disable: frozenset[str]) -> Block:
    given = frozenset(name for name in function.parameters if isinstance(name, Buffer))
    # Substitution exposes updates, and fusion needs to know both them and which loops are independent.
    if "fuse" not in disable:
        body = cancel_divisions(substitute_temporaries(hoist_invariants(body, aliases), aliases, given))
        body = snapshot_slices(clean(body))
        aliases = find_aliases(body)
    if "fuse" not in disable and (reusing := transform_in_place(body, aliases)) != body:
        body, aliases = reusing, find_aliases(reusing)
    if "merge" not in disable:
        body = batch_transforms(body, aliases)
    body = clean(lift_checks(number_values(body)))
    body = recognize_updates(body, function.reducible)
    if "fuse" not in disable:
        body = reduce_by_group(body, aliases)
        aliases = find_aliases(body)
    body = mark_independent(body, aliases)
    body = interchange(roll_batches(body), aliases)
    if "fuse" not in disable:
        axes = [axis for s in statements(body) if isinstance(s, Place) for axis in s.axes]
        body = contract_temporaries(fuse(body, aliases, any(axes), given), aliases)
        # Fused sweeps can be split only across their lines, which a directive might not allow.
        body = body if axes else fuse_sweeps(body, aliases)
        body = update_in_place(clean(body))
    return roll_dear(clean(body))
