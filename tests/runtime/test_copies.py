import pytest
import torch

from fusewright.runtime.copies import Copies

KINDS = [
    ((3, 4104), torch.float16), ((1,), torch.int64), ((2048,), torch.float32), ((0, 4), torch.float32),
    ((4,), torch.float32), ((2, 7), torch.int64), ((5,), torch.float16),
    *[((8 * n,), torch.bfloat16) for n in range(1, 16)],
]  # fmt: skip


def fenced(shape, dtype, device, shift=0):
    """Random bits, NaNs among them, and the bytes that they lie in."""
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = torch.randint(256, (size + 64,), dtype=torch.uint8, device=device)
    return memory[16 + shift : 16 + shift + size].view(dtype).view(shape), memory


@pytest.mark.parametrize("shift", [0, 8])
@pytest.mark.parametrize("inward", [False, True])
def test_every_byte_is_copied_and_no_other(inward, shift, backend, device):
    torch.manual_seed(0)
    fixed, loose = ([fenced(*kind, device, by) for kind in KINDS] for by in (0, shift))
    copies = Copies([tensor for tensor, _ in fixed], inward)
    assert [len(places) for places, _ in copies.groups] == (
        [16, 3] if backend == "triton" or device.type == "cuda" else []
    )
    sources, targets = (loose, fixed) if inward else (fixed, loose)
    wanted = [memory.clone() for _, memory in targets]
    for memory, (source, _), (target, _) in zip(wanted, sources, targets, strict=True):
        memory[target.storage_offset() * target.itemsize :][: target.nbytes] = source.flatten().view(torch.uint8)
    copies.copy([tensor for tensor, _ in loose])
    assert all(torch.equal(memory, found) for memory, (_, found) in zip(wanted, targets, strict=True))


def test_other_layouts(backend, device):
    x = torch.arange(32.0, device=device).view(4, 8)
    slots = [torch.empty_like(x), torch.empty_like(x.T)]
    for given in ([x, x.T], [x[:1].expand(4, 8), x.view(8, 4)]):
        Copies(slots, inward=True).copy(given)
        torch.testing.assert_close(Copies(slots, inward=False).clones(), given)
