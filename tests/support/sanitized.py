"""Runs kernels on ragged shapes, for compute-sanitizer: `python -m ... FAMILY BACKEND`."""

import sys
from unittest import mock

import torch

import fusewright as fw
from fusewright.ops.attention.cases import attention_case
from fusewright.ops.block.api import gated_mlp
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES as ALL_CASES
from fusewright.ops.int8 import tuning
from fusewright.ops.int8.attention import cases as attention
from fusewright.ops.int8.cases import CASES, linear_case
from fusewright.ops.int8.tiles import Native, Plan, Tile
from fusewright.ops.kda.cases import delta_case
from fusewright.ops.log_probs.cases import log_probs_case
from fusewright.ops.narrow.api import narrow_linear
from fusewright.ops.narrow.reference import Before, floats
from fusewright.ops.projection.description import Dense, Projection
from fusewright.testing.oracle import check, check_inference

FEW = [(1, 16, 1), (13, 1040, 17), (32, 528, 70), (70, 144, 40), (19, 131, 50), (2, 40000, 3)]
MANY = [(1, 16, 8), (300, 656, 264)]
EPILOGUES = [
    (torch.bfloat16, {}),
    (torch.float32, {"x": "int8 rows", "has": "bias", "activation": "silu"}),
    (torch.float16, {"x": "static", "has": "bias+output_scale"}),
]


def run(case, dtype):
    """Inputs and oracle stay on the CPU, so that the tool sees few kernels but ours."""

    def on_the_gpu(**arguments):
        result = case.function(**{name: t.cuda() if torch.is_tensor(t) else t for name, t in arguments.items()})
        return result.cpu() if torch.is_tensor(result) else [part.cpu() for part in result if part is not None]

    (check_inference if case.inference else check)(case, Draw(torch.device("cpu"), dtype), function=on_the_gpu)


def int8_native():
    launches = {Native(0, 1, 8, 512): FEW, Native(0, 2, 4, 2048): FEW}
    launches |= {Native(1): MANY, Native(2): MANY} if fw.device_facts().capability == (9, 0) else {}
    for launch, shapes in launches.items():
        with mock.patch.object(tuning, "plan", return_value=Plan("native", launch, None)):
            for shape in shapes:
                for dtype, options in EPILOGUES:
                    run(linear_case(*shape, **options), dtype)
            if launch.cluster:  # more tiles than blocks
                run(linear_case(2200, 144, 2056), torch.bfloat16)
    for tokens, width, outputs in ((1, 128, 1), (1, 4480, 41), (7, 384, 70), (13, 2176, 17), (70, 640, 40)):
        weight = torch.randint(2**31, (outputs, width // 8), dtype=torch.int32)
        x, scales = torch.randn(tokens, width).bfloat16(), torch.rand(outputs, width // 128).bfloat16()
        before = Before("rms_norm", torch.ones_like(x[0]).cuda()) if width == 4480 else None
        found = narrow_linear(x.cuda(), weight.cuda(), scales.cuda(), None, before).cpu()
        wanted = (torch.rms_norm(x, [width]) if before else x).float() @ floats(weight, scales, torch.float32).T
        assert (found - wanted).norm() < 0.01 * wanted.norm()
    for tokens, width, outputs in ((1, 16, 1), (1, 8208, 41), (13, 400, 17), (16, 80, 8200)):
        weight, scales = torch.randint(120, (outputs, width), dtype=torch.uint8), torch.rand(outputs, 1)
        x = torch.randint(1, 5, (tokens, width)).bfloat16()
        norm = Before("rms_norm", torch.ones_like(x[0]).cuda())
        found = narrow_linear(x.cuda(), weight.cuda(), scales.cuda(), None, norm).cpu()
        wanted = torch.rms_norm(x, [width]).float() @ floats(weight, scales, torch.float32).T
        assert (found - wanted).norm() < 0.07 * wanted.norm()  # E4M3 rounds by up to a sixteenth


def int8_triton():
    tested = [case for case in CASES if case.use == "test"]
    for case in {case.op: case for case in reversed(tested)}.values():
        run(case, torch.float32)
    for case in attention.CASES:
        if case.use == "test":
            run(case, torch.bfloat16)
    for form in ("plain", "transposed", "persistent")[: 2 + fw.device_facts().tma]:
        with mock.patch.object(tuning, "plan", return_value=Plan("triton", None, Tile(64, 64, 128, 4, 3, form))):
            run(linear_case(70, 272, 72, has="bias"), torch.float32)


def others():
    picked = {
        "routed_experts": 4,
        "clamped_swiglu": 2,
        "group_norm": 4,
        "embedding": 3,
        "linear_log_probs": 3,
        "jsd": 2,
        "attention_residual": 5,
    }
    for op, count in (picked | {"linear_jsd": 2}).items():
        for case in [case for case in ALL_CASES if case.op == op][:count]:
            run(case, torch.float32)
    run(log_probs_case(200, 512, 1000, entropy=True), torch.bfloat16)


def fp8():
    for tokens, width, inner in ((1, 16, 128), (300, 272, 384)):
        x, *weights = (
            torch.randn(shape).bfloat16().cuda().requires_grad_()
            for shape in ((tokens, width), (inner, width), (inner, width), (width, inner))
        )
        y = gated_mlp(x, [Projection(Dense(weight), in_fp8=True) for weight in weights])
        assert all(grad.cpu().isfinite().all() for grad in torch.autograd.grad(y, (x, *weights), y.detach()))
    x, up, down = (torch.randn(shape).cuda().requires_grad_() for shape in ((300, 48), (3, 288, 48), (3, 48, 144)))
    indices = torch.tensor([0, 2, 3]).repeat(300, 1).cuda()  # an expert without tokens, and a dropped choice
    y = fw.routed_experts(x, indices, x[:, :3], up, down, precision="fp8")
    assert all(grad.cpu().isfinite().all() for grad in torch.autograd.grad(y, (x, up, down), y.detach()))


def delta():
    packed = delta_case(fw.chunk_kda, 1, 150, 2, 128, gate="softplus", state=True, bounds=(3, 3, 20, 149))
    run(packed, torch.bfloat16)
    run(delta_case(fw.chunk_kda, 70, 2, 2, 128, gate="softplus", state=True), torch.bfloat16)  # more items than blocks
    run(delta_case(fw.chunk_gated_delta_rule, 70, 2, 2, 128, use_qk_l2norm_in_kernel=True), torch.bfloat16)


def documents():
    bounds = {"causal": True, "cu_seqlens": (3, 3, 4, 140, 331)}
    run(attention_case(1, 8, 2, 333, 333, 40, sinks=True, **bounds), torch.bfloat16)
    run(attention_case(1, 3, 1, 333, 333, 96, v=72, **bounds), torch.float16)
    for size in (64, 128):  # more items than blocks
        run(attention_case(1, 140, 140, 70, 67, size, window=9), torch.bfloat16)
    run(attention.attention_case(1, 2, 1, 515, 531, 64, causal=True), torch.bfloat16)


if __name__ == "__main__":
    torch.set_num_threads(1)
    family, backend = sys.argv[1:]
    with fw.use_backend(backend):
        int8 = int8_native if backend == "native" else int8_triton
        {"attention": documents, "delta": delta, "fp8": fp8, "others": others, "int8": int8}[family]()
    print("every result is right")
