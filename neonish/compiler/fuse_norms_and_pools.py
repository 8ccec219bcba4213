"""Two fusions that every fast backend makes. Each saves a trip of an image through memory."""

from __future__ import annotations

from neonish.compiler.fusion import Matcher, Test, fuse
from neonish.core.graph import Graph, Node
from neonish.ops.pool import MAX_POOLS

FUSED_NORM = "fused_norm"  # a batch norm, then perhaps an addition, then perhaps a ReLU
FUSED_POOL = "fused_pool"  # a max pooling and its index


def fuse_norms(graph: Graph, fusible: Test) -> Graph:
    """Normalise, add a residual and apply ReLU in one pass over memory."""
    match = Matcher(graph, fusible)
    chains = (with_residual(match, [norm], "relu") for norm in match.all("batch_norm"))
    return fuse(graph, [(FUSED_NORM, chain) for chain in chains if len(chain) > 1])


def fuse_pools(graph: Graph, fusible: Test) -> Graph:
    """Note where each maximum is while finding it, so that the input need not be kept."""
    match = Matcher(graph, fusible)
    pools = (node for node in graph.nodes if node.op in MAX_POOLS and fusible(node))
    pairs = ([pool, *index_of(match, pool)] for pool in pools)
    return fuse(graph, [(FUSED_POOL, pair) for pair in pairs if len(pair) > 1])


def index_of(match: Matcher, pool: Node) -> list[Node]:
    return match.reader(pool.inputs[0], "max_pool_index", lambda index: index.attrs == pool.attrs)


def with_residual(match: Matcher, chain: list[Node], last: str) -> list[Node]:
    """`chain`, followed by an addition of another image if there is one, and then by `last`."""

    def joins_images(node: Node) -> bool:
        shapes = {value.shape for value in node.inputs}
        return len(set(node.inputs)) == len(node.inputs) and len(shapes) == 1

    chain = chain + match.follower(chain[-1], "add", joins_images)
    made = chain[-1].output
    return chain + match.follower(
        chain[-1], last, lambda n: n.inputs[0] is made and joins_images(n)
    )
