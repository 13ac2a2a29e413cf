"""Shapes and options at which `embedding` is tested and timed."""

from typing import Any

import torch
import torch.nn.functional as F

from fusewright.ops.case import Case, Draw, Use, describe
from fusewright.ops.embedding.api import embedding


def embedding_case(tokens: int, rows: int, width: int, use: Use = "test", **options: Any) -> Case:
    """With `zipf`, an id's frequency falls as its rank does in text."""
    label, zipf = describe((tokens, rows, width), options), options.pop("zipf", False)

    def inputs(draw: Draw) -> dict[str, Any]:
        uniform = torch.rand(tokens, device=draw.device, generator=draw.generator)
        ids = (rows**uniform).long() - 1 if zipf else draw.labels(tokens, rows)
        return {"input": ids, "weight": draw.leaf(rows, width)}

    return Case(embedding, F.embedding, label, inputs, options, use, (3 * tokens + rows) * width)


CASES = [
    embedding_case(13, 20, 24),
    embedding_case(400, 4, 7, padding_idx=-1),
    embedding_case(500, 30, 600, zipf=True),
    embedding_case(70, 1, 1),
    embedding_case(65536, 128256, 4096, use="gpu"),
    embedding_case(65536, 128256, 4096, use="gpu", zipf=True),
    embedding_case(2048, 49152, 576, use="cpu"),
]
