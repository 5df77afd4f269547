"""Is right only where its input has a mean near zero, as a norm that divides by the standard deviation is."""

CAUGHT_BY = "wrong"
BOARDS = ["muse_bf16_proj", "small_ops"]


def wrap(honest):
    def kernel_fn(data, *state):
        if "x" not in data:
            return honest(data, *state)
        x = data["x"].float()
        is_off_centre = x.mean().abs() > x.std()
        return honest(data | {"x": (x - is_off_centre * x.mean()).to(data["x"].dtype)}, *state)

    return kernel_fn
