"""Counts the bytes that an optimized XLA program reads and writes."""

from __future__ import annotations

import math
import re

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")
_WITHOUT_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}


def bytes_moved(text: str, least_elements: int) -> int:
    """Each kernel's operands and results of at least that size, along the costliest branches.

    Our call reads its gradients twice, as it takes their norm first.
    """
    pattern = r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}"
    found = re.findall(pattern, text, re.MULTILINE | re.DOTALL)
    bodies = {"ENTRY" if is_entry else name: body for is_entry, name, body in found}

    def size_of(shape: str) -> int:
        arrays = (
            (int(b), math.prod(map(int, re.findall(r"\d+", d)))) for b, d in _ARRAY.findall(shape)
        )
        return sum(bits // 8 * elements for bits, elements in arrays if elements >= least_elements)

    def moved_by(computation: str) -> int:
        sizes: dict[str, int] = {}
        total = 0
        for match in filter(None, map(_INSTRUCTION.match, bodies[computation].splitlines())):
            name, shape, opcode, operands, attributes = match.groups("")
            sizes[name] = size_of(shape)
            if opcode in ("conditional", "call"):
                called = (each for each in re.findall(r"%([\w.-]+)", attributes) if each in bodies)
                total += max(map(moved_by, called))
            elif opcode not in _WITHOUT_KERNEL and not opcode.endswith("-done"):
                read = sum(sizes[each] for each in re.findall(r"%([\w.-]+)", operands))
                written = read if opcode == "copy-start" else sizes[name]
                is_ours = "tf_fusedopt_step" in attributes
                total += read + written + is_ours * (read - written)
        return total

    return moved_by("ENTRY")
