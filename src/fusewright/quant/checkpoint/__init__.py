"""The compressed-tensors checkpoint.

Stock transformers expands it to floats, with the `compressed-tensors` package. It misses Llama 4's experts and
Inkling 2's head, and cannot load Qianfan-OCR, or `int8_experts` in `w8a8`. `load_quantized` reads all of those.

transformers loads quantised weights into `nn.Linear` alone, so `Conv1D` layers and experts are stored as floats.
`fusewright.scales` holds their scales, which restore the integers, and the static cache's; `sidecar` gives its format.

`fusewright-files.json` lists the files that a save may replace; `manifest` gives its format. Without that list, the
config, shard index and dates decide. `FileExistsError` names any other model, training run or file of the user's that
would be overwritten or loaded with the checkpoint. A save needs room for the earlier checkpoint too, and the next load
or save completes one that died while renaming its files.
"""
