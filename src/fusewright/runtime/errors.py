"""The errors fusewright raises itself. Bad arguments raise the built-in `ValueError` or `TypeError`."""


class FusewrightError(RuntimeError):
    """Base of the errors below."""


class BackendError(FusewrightError):
    """A forced backend cannot take a call, or no backend can."""


class DataError(FusewrightError, ValueError):
    """A data file is broken, or does not say clearly what to train on."""


class ExtensionError(FusewrightError):
    """A native extension cannot be built or loaded."""


class PatchError(FusewrightError):
    """`patch` cannot do what was asked, or a patched model was given a call that it would get wrong."""


class StaleLogitsError(FusewrightError):
    """Lazy logits were first read after the tensors that define them had changed."""


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
