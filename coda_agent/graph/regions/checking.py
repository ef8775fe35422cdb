"""Compares a program with the region that it stands for."""

import torch
from torch import Tensor

from coda_agent.errors import CodaError
from coda_agent.graph.regions.region import Region, Sizes
from coda_agent.graph.regions.remembering import remembered
from coda_agent.primitives import meaning, parse, verify
from coda_agent.primitives.comparison import check_algebra


def check(region: Region, source: str, device: torch.device | str, sizes: Sizes | None = None) -> str | None:
    """Why the program is not to be trusted, or None."""
    device = torch.device(device)
    return remembered("checks", (region.key, source, device.type), lambda: _fault(region, source, device))


def _fault(region: Region, source: str, device: torch.device) -> str | None:
    sizes = dict(zip(region.variables, (3, 5, 2, 7, 4, 6), strict=False))
    arguments = region.draw(sizes, device)
    try:
        program = verify(parse(source), arguments)
        wide = [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments]
        found = meaning(program, wide)
    except (CodaError, IndexError) as error:
        return str(error)
    exact = region(*wide, cast=lambda dtype: torch.float64 if dtype.is_floating_point else dtype)
    for at, (got, want) in enumerate(zip(found, exact, strict=True)):
        if report := check_algebra(got, want).report:
            return f"output {at} is wrong: {report}"
    return None
