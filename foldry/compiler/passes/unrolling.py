"""Writes a short loop out in full, so that lanes or threads can run along another one.

for i: out[i] = sum(x[i, j] for j in range(3))  ->  for i: out[i] = x[i, 0] + x[i, 1] + x[i, 2]
"""

import dataclasses

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.nest import GONE, Loop, Nest


def unroll(nest: Nest, loop: int) -> Nest:
    role, extent = nest.loops[loop]
    assert isinstance(extent, int)
    last = nest.of(role) == [loop]
    loops = (*nest.loops[:loop], Loop(GONE, 1), *nest.loops[loop + 1 :])

    # Copies come first and folds go second: a fold is what tells `shifted` to leave a stage alone.
    def copy_elements(node: Node) -> Node:
        if node.op not in ir.FOLDS or node.role != role:
            return node
        states = [nest.shifted(node.args, loop, step) for step in range(extent)]
        return node.with_args(node.reducer.tile(states))

    def drop_fold(node: Node) -> Node:
        if node.op is Op.PART and node.args[0].role == role:
            return ir.cast(node.args[0].args[node.field], node.dtype)
        return node

    stores = []
    for store in nest.rewritten(copy_elements).stores:
        inside = role == Role.KEPT or (role == Role.REDUCED and store.per_element)
        for step in range(extent if inside else 1):
            stores += nest.shifted_stores([store], loop, step)
    unrolled = dataclasses.replace(nest, loops=loops, stores=tuple(stores))
    if not last:
        return unrolled
    if role == Role.REDUCED:
        stores = [store._replace(per_element=False) for store in stores]
    return dataclasses.replace(unrolled, stores=tuple(stores)).rewritten(drop_fold)
