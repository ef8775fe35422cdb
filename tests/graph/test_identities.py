import pytest
import torch

from coda_agent.graph.rules.identities import IDENTITIES


@pytest.mark.parametrize("identity", IDENTITIES, ids=lambda identity: identity.pattern)
def test_both_sides_of_an_identity_are_equal(identity):
    generator = torch.Generator().manual_seed(0)
    x, y, m = (torch.randint(-4, 5, shape, generator=generator).double() for shape in ((3, 7), (3, 7), (3, 1)))
    reductions = {
        "sum": torch.sum,
        "mean": torch.mean,
        "max": torch.amax,
        "min": torch.amin,
        "logsumexp": torch.logsumexp,
    }
    names = {name: lambda z, f=f: f(z, 1, keepdim=True) for name, f in reductions.items()}
    names |= {
        name: getattr(torch, name)
        for name in ("exp", "log", "where", "sigmoid", "sqrt", "rsqrt", "eq", "ne", "maximum")
    }
    names |= {"var": lambda z: z.var(1, correction=0, keepdim=True), "silu": torch.nn.functional.silu}
    names |= {"int": torch.Tensor.long, "float": torch.Tensor.double, "x": x, "y": y, "m": m, "c": y > 0, "n": 7}
    names["y"] = y.exp() if "log(y)" in identity.pattern else y
    torch.testing.assert_close(eval(identity.pattern, names), eval(identity.result, names), equal_nan=True)
