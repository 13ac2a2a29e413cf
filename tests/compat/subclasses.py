"""A loss written as Liger's users write theirs, on either library's base class."""


def squared_gap(student, teacher, target, ignore_index, beta, power):
    return beta * ((student - teacher).abs().pow(power).mean(-1) * (target != ignore_index)).sum()


def distillation(base, **options):
    class Distillation(base):
        distillation_loss_fn = staticmethod(squared_gap)

        @classmethod
        def forward(cls, ctx, *tensors):
            return super().forward(cls, ctx, *tensors, compiled=False, power=2, **options)

    return Distillation
