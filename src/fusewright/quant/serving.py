def prepare(model, transposed):
    model.eval().requires_grad_(False); return {}
