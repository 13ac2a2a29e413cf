"""Whether the disk can hold what a run must write."""

import shutil
from pathlib import Path

from torch import nn

from fusewright.train.checkpoint import trained_tensors


def check_room(folder: Path, model: nn.Module, result_bytes: int, saves_on_the_way: bool) -> None:
    """It errs towards training: what the folder holds now is counted as free."""
    trained = sum(tensor.numel() * tensor.element_size() for tensor in trained_tensors(model).values())
    # The last step's weights lie beside the result, and before that beside a checkpoint with AdamW's two moments.
    needed = trained + max(result_bytes, 3 * trained * saves_on_the_way)
    usage = shutil.disk_usage(folder)
    room = usage.free + sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if usage.total and room < needed:  # some network drives report nothing
        raise OSError(
            f"the run needs at least {needed / 1e6:,.1f} MB of disk space, and {folder} has {room / 1e6:,.1f} MB; "
            "make room, or choose another --out"
        )
