"""What to use for the parts of Liger that the adapters lack, by patterns of their paths. The first that fits counts."""

ADVICE = {
    r"^(ops\.)?backends\b": "Choose kernels with fusewright.use_backend, and see the choice with fusewright.explain",
    r"^ops\.(?!utils\.)|^functional$|Function$": (
        "Liger's kernels and autograd classes have no counterpart. Call the function of the same op in "
        "fusewright.compat.liger.transformers.functional or .chunked_loss.functional, or else keep Liger for that op"
    ),
    r"^transformers\.trainer\.": "Use TRL's own trainer on a model that has been through fusewright.patch",
    r"apply_liger_kernel_to_|^transformers\.model\.(?!loss_utils\.)": (
        "Call fusewright.patch(model), which takes a model of any type"
    ),
    r"KLDivLoss$|fused_linear_kl_div$": "Call fusewright.linear_kl_div",
}
