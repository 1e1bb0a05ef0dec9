"""Turning keys back into coordinates, for every linearization. Results are rank x count."""

import math

import numpy as np


def bits_for(shape):
    return [max(length - 1, 0).bit_length() for length in shape]


def z_axes(shape):
    """The axis of each bit of a Z-order key, lowest first."""
    bits = bits_for(shape)
    axes = range(len(shape))[::-1]
    return [axis for bit in range(max(bits)) for axis in axes if bit < bits[axis]]


def with_remaining_bits(axes, shape):
    axes = list(axes)
    for axis, bits in reversed(list(enumerate(bits_for(shape)))):
        axes += [axis] * (bits - axes.count(axis))
    return axes


def spread(keys, axes, rank):
    """Deal bit i of each key to axis `axes[i]`."""
    coords, used = np.zeros((rank, len(keys)), np.int64), [0] * rank
    for bit, axis in enumerate(axes):
        coords[axis] |= ((keys >> bit) & 1).astype(np.int64) << used[axis]
        used[axis] += 1
    return coords


def key_count(order, shape):
    return 1 << len(z_axes(shape)) if order == "z" else math.prod(shape)


def in_order(keys, order, shape):
    if order == "z":
        return spread(keys, z_axes(shape), len(shape))
    return np.array(np.unravel_index(keys, shape, {"row": "C", "column": "F"}[order]))


def tree_coords(keys, record, shape):
    layout = record["layout"]
    name = layout["linearization"] or record["order"]
    if name == "interleaved":
        return spread(keys, with_remaining_bits(layout["bits"], shape), len(shape))
    if name != "blocked":
        return in_order(keys, name, shape)
    block = layout["block"] or record["tile"]
    grid = [-(-length // side) for length, side in zip(shape, block, strict=True)]
    outer, inner = np.divmod(keys, math.prod(block))
    corners = in_order(outer, layout["block_order"], grid) * np.array(block)[:, None]
    return corners + in_order(inner, record["order"], block)
