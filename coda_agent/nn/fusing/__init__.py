"""`fuse` for any model: each layer goes through the back end, and the loss is chunked where it can be."""

from coda_agent.nn.fusing import trainers
from coda_agent.nn.fusing.finding import layers
from coda_agent.nn.fusing.models import checked, fuse, unfuse

__all__ = ["checked", "fuse", "layers", "trainers", "unfuse"]
