"""The files that a checkpoint's processor reads, which neither its model nor its tokenizer saves."""

import shutil
from pathlib import Path

from fusewright.quant.checkpoint.layout import CONFIG
from fusewright.runtime.errors import first_line

_PATTERNS = ("*processor_config.json", "audio_tokenizer_config.json", "chat_template.json", "normalizer.json")
"""All are settings in JSON. Loading the processor to save it could need torchvision, or the checkpoint's own code."""


def companions(source: str) -> list[Path]:
    """`source` is a folder, or a name on the Hugging Face hub."""
    from huggingface_hub import snapshot_download

    folder = Path(source).expanduser()
    if not folder.is_dir():
        try:  # with the config, since the hub client warns if nothing matches
            folder = Path(snapshot_download(source, allow_patterns=[CONFIG, *_PATTERNS], ignore_patterns=["*/*"]))
        except Exception as error:  # the hub client has no common base for its failures
            raise FileNotFoundError(f"the hub did not give the processor of {source}: {first_line(error)}") from error
    return sorted(path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file())


def copy_companions(source: str, folder: Path) -> None:
    """Into a folder that is being written. The files that it holds already stay as they are."""
    for path in companions(source):
        if not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
