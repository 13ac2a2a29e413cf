"""Where the GPU's time goes in two steps with experts: `python benchmarks/profile_steps.py OUT.json`."""

import sys
from pathlib import Path

import torch

from fusewright.bench import results, timing, workers, workloads
from fusewright.testing.environment import versions

STEPS = (workloads.GPU_ATTENTION[1], workloads.GPU_FP8[3]._replace(in_fp8=False))
KINDS = {
    "experts' products": ("GroupProblemShape", "grouped_"),
    "experts' moves and activation": ("experts_",),
    "attention": ("fusewright::attention", "interval_attention", "sdpa"),
    "projections and head": ("nvjet", "gemm", "exp_"),
    "AdamW": ("multi_tensor_apply",),
    "the rest": ("",),
}
"""By a part of the kernel's name. The first that fits counts."""


def profile(work: workloads.Workload, device: torch.device) -> dict[str, float]:
    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model = workloads.build("fusewright", work, device, Path())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batch = {name: value.to(device) for name, value in next(workloads.batches(work, model.config.vocab_size)).items()}
    for _ in range(3):
        step()
    found = dict.fromkeys(KINDS, 0.0)
    for name, ms in timing.kernel_times(step, device).items():
        found[next(kind for kind, parts in KINDS.items() if any(part in name for part in parts))] += ms
    return found


def main(out: Path) -> None:
    device, profiles = torch.device("cuda"), {}
    for work in STEPS:
        profiles[work.label] = profile(work, device)
        workers.release(device)
    results.save(out, {"environment": {"device": torch.cuda.get_device_name()} | versions(), "profiles": profiles})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
