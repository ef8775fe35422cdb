"""Cuts a functional ATen graph into regions, finds each one's programs, and checks them."""

from coda_agent.graph.regions.checking import check
from coda_agent.graph.regions.cutting import Cut, cut
from coda_agent.graph.regions.extraction import Place
from coda_agent.graph.regions.region import Region
from coda_agent.graph.regions.replacing import replace
from coda_agent.graph.regions.searching import programs

__all__ = ["Cut", "Place", "Region", "check", "cut", "programs", "replace"]
