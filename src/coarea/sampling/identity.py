"""Recognise a model and its data in another process."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import jax
import numpy as np

from coarea.model.problem import Problem
from coarea.model.traced import Traced

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def fingerprints(model: Problem) -> dict[str, str]:
    """Of the operations, with the Python numbers among them; and of the arrays."""
    parts, digest = (model.program.values, model.log_terms, model.constraints), hashlib.sha256()
    digest.update(repr((model.program.layout, sorted(model.program.likelihood))).encode())
    for constraint in model.constraints:
        static = [getattr(constraint, x.name) for x in fields(constraint) if x.metadata]
        digest.update(repr(static).encode())
    for part in jax.tree.leaves(parts, is_leaf=lambda node: isinstance(node, Traced)):
        if isinstance(part, Traced):
            code = part.code
            digest.update(_ADDRESS.sub("", f"{code.inputs}{code.outputs}{code.jaxpr}").encode())
            digest.update(code.signature[0].digest)
    return {"model": digest.hexdigest(), "data": hash_arrays(jax.tree.leaves(parts))}


def hash_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
