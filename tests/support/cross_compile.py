"""Compiles every kernel for a GPU that need not be present: `python -m tests.support.cross_compile sm_90 [gpu]`.

It runs the case tables on CPU tensors, with each launch replaced by a compilation, and prints one line a variant.
With `gpu` it takes the benchmark shapes instead of the test shapes. TRITON_INTERPRET must be unset.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusewright as fw
from fusewright.ops.attention import intervals, mask_kernel
from fusewright.ops.block import cases as block
from fusewright.ops.block import product_kernel, row_kernels
from fusewright.ops.block.norm import Norm
from fusewright.ops.case import Draw
from fusewright.ops.cases import CASES
from fusewright.ops.clamped import api as clamped_api
from fusewright.ops.clamped import cases as clamped
from fusewright.ops.cross_entropy import cases as losses
from fusewright.ops.cross_entropy import exp_kernels
from fusewright.ops.distill import kernel_math as distill_math
from fusewright.ops.distill import stored
from fusewright.ops.fp8 import gated, spans
from fusewright.ops.fp8 import kernels as fp8
from fusewright.ops.fp8.products import rounded
from fusewright.ops.int8 import cases as int8
from fusewright.ops.int8 import tuning, tuning_table
from fusewright.ops.int8.attention import prefill
from fusewright.ops.int8.attention.api import APPEND, attend
from fusewright.ops.int8.attention.reference import AttentionOptions
from fusewright.ops.int8.kernels.linear import int8_persistent_product
from fusewright.ops.int8.tiles import Native, Plan, Tile
from fusewright.ops.kda.cases import delta_case
from fusewright.ops.kda.kernels import tuning as delta_tuning
from fusewright.ops.log_probs import cases as log_probs
from fusewright.ops.log_probs import product_kernels
from fusewright.ops.moe import cases as moe
from fusewright.ops.moe.fp8_products import fp8_experts_product
from fusewright.ops.narrow import kernels as quantised
from fusewright.ops.projection.description import FourBit, Lora
from fusewright.ops.projection.lora import Adapters
from fusewright.ops.projection.tape import Gradients
from fusewright.ops.rope.table_kernel import tables
from fusewright.quant import formats
from fusewright.runtime import device, launch, triton_support
from fusewright.runtime.copies import Copies
from fusewright.runtime.dispatch import OPS
from fusewright.testing.oracle import evaluate, outputs_of

TARGETS = {  # with the shared memory that a block may use
    "sm_80": (GPUTarget("cuda", 80, 32), 166912),
    "sm_90": (GPUTarget("cuda", 90, 32), 232448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65536),
}

HOPPER_ONLY = (
    product_kernels.log_probs_product,
    exp_kernels.exp_product,
    product_kernel.glu_backward_product,
    int8_persistent_product,
    fp8_experts_product,
)


class EmptyDraw(Draw):
    """Nothing runs, so the values do not matter, and untouched pages cost no memory."""

    def normal(self, *shape, std=1.0, mean=0.0, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype)


def empty_product(a, b, out=None):
    return a.new_empty(len(a), b.shape[1])


def skipped_in_kernels(method, instead=lambda self, *args, **kwargs: self):
    """Where autograd records the call, it has to run."""
    return lambda *args, **kwargs: (method if torch.is_grad_enabled() else instead)(*args, **kwargs)


def registers(binary):
    if "cubin" not in binary.asm:
        return ""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return re.search(r"REG:\d+ STACK:\d+", usage).group()


def compile_caches(dtype):
    """What no public case reaches: writing a cache, decoding from a float one, and the widest tiles."""
    for size in (64, 128, 256):
        new, at = torch.empty(1, 2, 1, size, dtype=dtype), torch.zeros(1, dtype=torch.int64)
        floats, scales = torch.empty(1, 2, 512, size, dtype=dtype), torch.empty(1, 2, 512)
        ints, seen = floats.to(torch.int8), torch.ones(1, 1, 1, 512, dtype=torch.bool)
        APPEND(new, new, ints, ints, scales, scales, at)
        APPEND(new, new, floats, floats, None, None, None)
        attend(AttentionOptions(1.0, False, dtype), new, floats, floats, None, None, None, None, seen, None, at)
        fw.int8_attention(floats, ints, ints, scales, scales, mask=floats.new_empty(512, 512))
        prefill.expanded(ints, ints, scales, scales)


def compile_narrow(dtype, has_fp8):
    for format in ("int4/128", "int4/32", "token", "fp8"):
        layer = formats.new_layer(format, 4096, 16384, torch.device("cpu"), dtype)
        tensors = layer.weight, layer.weight_scale
        quantised.by_rows(torch.empty(1, 4096, dtype=dtype), *tensors, None, torch.empty(2, dtype=torch.int64), 4)
        quantised.expanded(*tensors, dtype)
        for tokens in (1, 16, 64) if format.startswith("int4") or (has_fp8 and format == "fp8") else ():
            layer(torch.empty(tokens, 4096, dtype=dtype))


def compile_block(dtype):
    """What only a patched layer reaches, in its largest tiles."""
    bounds = torch.empty(16, 2, dtype=torch.int32)
    for size, narrow, cap in ((64, 64, 0.0), (128, 128, 0.0), (256, 256, 9.0), (96, 32, 0.0)):
        q, k, v = (torch.empty(8, *shape, dtype=dtype) for shape in ((4, size), (2, size), (2, narrow)))
        call = intervals.Call(intervals.AttentionOptions(1.0, 0.0, cap), bounds, q, k, v)
        out, lse = call.forward()
        call.backward(out, lse, out)
    x = torch.empty(8, 512, dtype=dtype)
    for rank in (16, 64):
        adapters = Adapters("", [Lora(torch.empty(rank, 512), torch.empty(512, rank), 1.0, 0.1)], [0], dtype)
        low = adapters.low(x, seeds := adapters.draw(x))
        adapters.write_results(adapters.dlow(x), x)
        adapters.write_results(low, x, adds=True), adapters.grad_input(low, seeds, onto=x)
        adapters.grad_input(low, seeds), adapters.grad_downs(x, low, seeds), adapters.grad_ups(x, low)
    packed, floats = torch.empty(2048, dtype=torch.uint8), torch.empty(256)
    FourBit(x.shape, packed, floats, floats, 64).write(x)
    FourBit(x.shape, packed, floats, packed, 64, floats, floats, floats, 256).write(x)
    row_kernels.take(x, torch.empty(8, dtype=torch.int32))
    mask_kernel.extents(torch.empty(1, 8, 8, dtype=torch.bool))


@mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # some results are indices
def compile_fp8(dtype):
    for width in (512, 8192, 20000):
        parts, grad = torch.empty(8, 2 * width, dtype=dtype), torch.empty(8, width, dtype=dtype)
        for with_floats in (False, True):
            hidden, slopes = gated.forward("silu", parts, with_floats, True)
            gated.backward(grad, slopes, with_floats, hidden)
    turned = torch.empty(width, 128, dtype=torch.float8_e4m3fn)
    for source in (rows := rounded(fp8.STEPS, grad)).values, grad:
        fp8.STEPS.turn(source, fp8.STEPS.balance(rows.scales, rows.scales, source is grad)[0], turned)
    for layout in ("halves", "interleaved"):
        x, up, down = (
            torch.empty(shape, dtype=dtype).requires_grad_() for shape in ((8, 2048), (4, 1536, 2048), (4, 2048, 768))
        )
        y = fw.routed_experts(
            x, torch.zeros(8, 2, dtype=torch.int64), x[:, :2], up, down, layout=layout, precision="fp8"
        )
        y.backward(y.detach())
    weights, values = [torch.empty(128, 512, dtype=dtype)] * 3, torch.empty(384, 512, dtype=turned.dtype)
    fp8.STEPS.round(weights, values, scales := torch.empty(384))
    fp8.STEPS.turn_weights(weights, scales, values.view(512, 384), torch.empty(512))
    fp8.STEPS.round(weights, values, scales, torch.empty(512), scales)
    norm, x = Norm(grad[0, :4096], None, 1e-6, False, 0.0, True), grad[:, :4096]
    norm.backward(*norm.rounded(x, dtype, None, True), x, Gradients([id(norm.weight)]), x, again=True, rounds=True)
    fp8.turn(rows.values, None, turned)
    spans.level_rows(by_span := spans.empty(x, *x.shape))
    spans.level_tokens(by_span.scales, rows.scales)
    spans.level_tokens(rows.scales, rows.scales, True, torch.empty(3, dtype=torch.int32))


def main(name, use="test"):
    target, shared_memory = TARGETS[name]
    seen = set()

    def compile_instead(kernel, warps, constants, launch, loaded, key, programs, args):
        switches = tuple(v for v in constants.values() if use != "test" or isinstance(v, (bool, str)))
        wide = constants.get("WIDTH", 0) > constants.get("BLOCK", 0)
        variant = (kernel.name, tuple(arg is None for arg in args), switches, wide)
        variant += tuple(constants.get(name) for name in ("ROWS", "COLS", "DEPTH")) if "DEPTH" in constants else ()
        variant += (args[0].dtype, args[1].dtype) if kernel.name.startswith(("narrow", "int8_product")) else ()
        variant += (args[0].dtype, constants["K_BLOCK"], constants["ROWS"]) if kernel.name == "int8_attend" else ()
        variant += (
            (constants.get("SIZE"), constants.get("RANK")) if kernel.name.startswith(("interval", "lora")) else ()
        )
        if variant not in seen:
            seen.add(variant)
            binary = kernel.compile(target, args, warps, constants)
            print(kernel.name, constants, f"warps:{warps} shared:{binary.metadata.shared}", registers(binary))
            # See `plan` in the delta rule's tuning.py. A tile of 16 rows feeds a product that is never run.
            tiles = re.findall(r"memdesc<(?!16x)[^>]*?(#shared\d*)", binary.asm["ttgir"])
            swizzles = re.findall(r"(#shared\d*) = #ttg.nvmma_shared<.swizzlingByteWidth = (\d+)", binary.asm["ttgir"])
            if (
                name == "sm_90"
                and kernel.name.startswith(("delta", "int8_attend", "interval"))
                and "warp_group_dot" in binary.asm["ttgir"]
            ):
                assert len({width for tile, width in swizzles if tile in tiles}) == 1, f"{kernel.name} mixes swizzles"
            if name == "sm_80" and kernel.name.startswith("interval"):  # the tiles of consumer cards too
                assert binary.metadata.shared <= 99 * 1024, f"{kernel.name} needs over 99 KB"
            used_here = name == "sm_90" or kernel not in HOPPER_ONLY
            assert binary.metadata.shared <= shared_memory or not used_here, (
                f"{kernel.name} needs too much shared memory"
            )

    cpu, vendor = torch.device("cpu"), "nvidia" if target.backend == "cuda" else "amd"
    facts = device.DeviceFacts(cpu, "unknown", name, name, multiprocessors=132, shared_memory=shared_memory)
    with (
        mock.patch.object(launch.Kernel, "_launch_slowly", compile_instead),
        mock.patch.object(triton_support, "_cached_device_refusal", return_value=None),
        mock.patch.dict(device._READERS, cpu=lambda _: facts),
        mock.patch.object(
            intervals,
            "read_facts",
            return_value=replace(facts, capability=divmod(target.arch, 10) if vendor == "nvidia" else None),
        ),
        mock.patch.object(quantised, "read_facts", return_value=replace(facts, vendor=vendor)),
        mock.patch.object(delta_tuning, "read_facts", return_value=replace(facts, vendor=vendor)),
        mock.patch.object(torch, "mm", skipped_in_kernels(torch.mm, empty_product)),
        mock.patch.object(torch.Tensor, "addmm_", skipped_in_kernels(torch.Tensor.addmm_)),
        mock.patch.object(torch.Tensor, "add_", skipped_in_kernels(torch.Tensor.add_)),
        mock.patch.object(exp_kernels, "_pays", lambda chunk: chunk.x.shape[1] >= 512),
        mock.patch.object(product_kernel, "_pays", lambda dy: dy.shape[1] >= 512),
        mock.patch.object(product_kernels, "_pays", lambda tile: tile.x.shape[1] >= 512),
        mock.patch.object(distill_math, "read_facts", return_value=replace(facts, vendor=vendor)),
        mock.patch.object(stored, "check_values", lambda *args: None),
        mock.patch.object(clamped_api, "_converts_fp8", return_value=True),
        fw.use_backend("triton"),
    ):
        cases = [case for case in CASES if case.use == use and case.op in OPS and "triton" in OPS[case.op].names]
        cases.append(log_probs.log_probs_case(64, 512, 1000, ignored=0, **log_probs.EVERYTHING | {"bias": False}))
        cases += [clamped.fp8_case(64, 256, use)] if name in ("sm_90", "sm_100") else []
        cases.append(moe.experts_case(64, 512, 512, 8, 2))
        cases.append(block.mlp_case(64, 512, inner=1008))
        cases.insert(0, delta_case(fw.chunk_kda, 1, 64, 1, 256, gate="softplus"))  # needs the most shared memory
        for case in [*cases, losses._case(512, 512, 1000, ignored=0, weighted=True, z_loss=0.1, memory_budget=2**19)]:
            inputs = case.inputs(EmptyDraw(cpu, torch.bfloat16))
            if case.inference:
                case.function(**inputs, **case.options)
                continue
            upstream = [torch.empty_like(output) for output in outputs_of(case.function(**inputs, **case.options))]
            evaluate(case.function, inputs, case.options, upstream)
            if case.op.startswith("fused_recurrent"):
                torch.no_grad()(case.function)(**inputs, **case.options)
        for dtype in (torch.float32, torch.bfloat16):
            compile_caches(dtype)
        tables(torch.empty(1, 4, dtype=torch.int64), torch.empty(32), 1.0, torch.bfloat16)
        compile_block(torch.bfloat16)
        if has_fp8 := name in ("sm_90", "sm_100"):
            compile_fp8(torch.bfloat16)
        compile_narrow(torch.bfloat16, has_fp8)
        for inward in (False, True):
            Copies([torch.empty(8)], inward).copy([torch.empty(8)])
        plans = {row[2] for row in (tuning_table.HOPPER if name == "sm_90" else tuning.ELSEWHERE)}
        plans.add(Plan("triton", Native(), Tile(128, 256, 128, 8, 3, "persistent")))
        for plan in plans:
            with mock.patch.object(tuning, "plan", return_value=plan):
                # A float32 result needs the most shared memory.
                fw.int8_linear(**int8.linear_case(3, 4096, 512, has="bias").inputs(EmptyDraw(cpu, torch.float32)))

    missed = {kernel.name for kernel in launch.KERNELS} - {variant[0] for variant in seen}
    missed = {kernel for kernel in missed if has_fp8 or not kernel.startswith("fp8")}
    assert use != "test" or not missed, f"no case launches {missed}"
    print(f"compiled {len(seen)} variants of {len(launch.KERNELS)} kernels for {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
