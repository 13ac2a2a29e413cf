"""What to use for the parts of FLA that the adapters lack, by patterns of their paths. The first that fits counts."""

ADVICE = {
    r"^models$": "Load the model with transformers and call fusewright.patch, or use the hybrid in fusewright.models",
    r"^utils\.[^.]+$": (
        "The names of fla.utils's submodules are in fusewright.compat.fla.utils itself. Keep FLA for its Ascend and "
        "autotuner helpers"
    ),
    r"^modules\.(fused_linear_cross_entropy|FusedLinearCrossEntropyLoss)$": "Call fusewright.linear_cross_entropy",
    r"^modules\.(fused_cross_entropy|FusedCrossEntropyLoss)$": "Call fusewright.cross_entropy",
    r"^modules\.(layernorm|RMSNorm|LayerNorm|GroupNorm)$": "Call fusewright.rms_norm, layer_norm or group_norm",
    r"^modules\.(rotary|RotaryEmbedding)$": "Call fusewright.rope",
    r"^modules\.(mlp|GatedMLP)$": "Call fusewright.swiglu between the projections",
}
