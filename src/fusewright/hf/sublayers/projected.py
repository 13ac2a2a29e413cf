"""The projection of q or k on its way to the rotary function, whose result one kernel has already computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewright.hf.placeholder import Placeholder


class Route(NamedTuple):
    """What has been done to `[B, T, width]`."""

    head_size: int = 0
    transposed: bool = False
    norm: nn.Module | None = None


class Rotated(NamedTuple):
    """`value` is the projection after `route`, rotated by these very tables."""

    value: Tensor
    route: Route
    cos: Tensor
    sin: Tensor


class Projected(Placeholder):
    __slots__ = ("rotated", "route", "sizes")

    def __init__(
        self,
        finish: Callable[[], Tensor],
        sizes: tuple[int, int, int],
        rotated: Any,
        route: Route = Route(),  # noqa: B008
        parent: "Projected | None" = None,
    ) -> None:
        super().__init__(finish, parent)
        self.sizes, self.route = sizes, route
        self.rotated: Rotated = rotated

    def _then(self, step: Callable[[Tensor], Tensor], route: Route) -> "Projected":
        return Projected(lambda: step(self.compute()), self.sizes, self.rotated, route, self)

    def view(self, *shape: Any) -> Any:
        sizes = shape[0] if len(shape) == 1 else shape
        if not self.route.head_size and isinstance(sizes, (tuple, list)) and len(sizes) == 4 and sizes[3] > 0:
            batch, tokens, width = self.sizes
            if sizes[0] == batch and sizes[1] == tokens and sizes[2] in (-1, width / sizes[3]) and not width % sizes[3]:
                return self._then(lambda x: x.view(sizes), Route(sizes[3]))
        return self.compute().view(*shape)

    def transpose(self, first: int, second: int) -> Any:
        size, transposed, norm = self.route
        if size and {first, second} == {1, 2}:
            return self._then(lambda x: x.transpose(1, 2), Route(size, not transposed, norm))
        return self.compute().transpose(first, second)

    def normed_by(self, module: nn.Module) -> Any:
        size, transposed, norm = self.route
        if size and norm is None:
            return self._then(module.forward, Route(size, transposed, module))
        return module.forward(self.compute())

    def arrives(self, cos: Any, sin: Any) -> bool:
        """Whether rotating it by these tables gives `rotated.value`."""
        rotated = self.rotated
        return self.route == rotated.route and cos is rotated.cos and sin is rotated.sin and self.is_pending()
