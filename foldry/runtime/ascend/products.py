"""What each Ascend product offers a kernel."""

from typing import NamedTuple

BLOCK_BYTES = 32  # Unified Buffer addresses are multiples of it, and cores may not share one
REPEAT_BYTES = 256  # what a vector instruction handles in one step


class Product(NamedTuple):
    name: str
    series: str
    cores: int  # vector cores
    buffer_bytes: int  # of each core's Unified Buffer
    vendor_name: str  # as bishengir-opt knows it

    @property
    def enough_cores(self) -> float:
        """How many a launch should keep busy."""
        return 0.9 * self.cores


# The first of each series is what the series' name stands for.
PRODUCTS = (
    Product("910B1", "A2", 48, 192 * 1024, "Ascend910B1"),
    Product("910B2", "A2", 48, 192 * 1024, "Ascend910B2"),
    Product("910B3", "A2", 40, 192 * 1024, "Ascend910B3"),
    Product("910B4", "A2", 40, 192 * 1024, "Ascend910B4"),
    Product("910_9391", "A3", 48, 192 * 1024, "Ascend910_9391"),
    Product("910_9381", "A3", 48, 192 * 1024, "Ascend910_9381"),
    Product("910_9372", "A3", 40, 192 * 1024, "Ascend910_9372"),
    Product("910_9362", "A3", 40, 192 * 1024, "Ascend910_9362"),
    Product("950PR_9579", "950", 56, 248 * 1024, "Ascend950PR_9579"),
    Product("950PR_9589", "950", 64, 248 * 1024, "Ascend950PR_9589"),
    Product("950PR_9599", "950", 72, 248 * 1024, "Ascend950PR_9599"),
)


def product_named(target: str) -> Product:
    """From a name such as "ascend", "ascend:A3" or "ascend:910B4"."""
    for product in PRODUCTS:
        if target in ("ascend", f"ascend:{product.name}", f"ascend:{product.series}"):
            return product
    known = dict.fromkeys(name for product in PRODUCTS for name in (product.series, product.name))
    raise ValueError(f"unknown target {target!r}; the Ascend products are {', '.join(known)}")
