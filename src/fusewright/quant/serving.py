from fusewright.quant.fusion.install import fuse
def prepare(model, transposed):
    model.eval().requires_grad_(False); return fuse(model)
