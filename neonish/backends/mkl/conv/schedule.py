"""Divide a convolution among threads and caches, and estimate what that costs.

The estimate is a function of the shapes, the vector width, the size of L2 and the thread count,
so the same machine always makes the same choice. Its unit is one core's cycle.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from neonish.backends.mkl.conv.methods import Method
from neonish.backends.mkl.conv.problem import Problem
from neonish.backends.mkl.long_sums import parts_for
from neonish.backends.mkl.microkernel import DEPTH_STEP, SPARSE_K_BLOCK
from neonish.core.layout import ceil_div, round_up

FMA_CYCLES = 0.56  # two a cycle, less the loop's overhead
BYTES_PER_CYCLE = 5  # that one core gets from beyond its L2
L3_BYTES_PER_CYCLE = 25  # for scratch memory that spills from L2: its streams overlap the FMAs
L3_SHARE_BYTES = 3 << 20  # how much scratch memory a thread can expect to stay in L3
BLOCK_CYCLES = 1.5  # for each vector of a GEMM's result: the loop's ends, and the store
L2_SHARE = 0.5  # what a unit may fill: images stream through, and a sibling thread may share it
L2_SHARE_FOR_SUMS = 0.7  # a weight gradient's, whose sums stay there from unit to unit
MOST_SHARED_TILES = 160  # up to here, a weight gradient may take all of them as one unit
L2_SHARE_FOR_CHUNKS = 0.5  # for each of two buffers, where filters are packed late
PACKING_CYCLES = 4  # for each vector of packed filters, while those stay in the cache
STRIP_BYTES = 20 * 1024  # of L1, for the methods that keep a strip of an image there
MOST_SITES = 384  # a larger unit gains nothing
STREAMED_SITES = 64  # at least, where each unit fetches all filters from beyond L2
SHORT_SITE_BYTES = 512  # up to here, the sites of a microkernel block map to different cache sets
MOST_CHUNK_CHANNELS = 256  # a weight gradient's GEMM reads across them, a site at a time
UNIT_TILES = 24  # Winograd's sites are many points each; a weight gradient takes twice as many


class Target(NamedTuple):
    lanes: int
    registers: int
    panel_vectors: int
    l2_bytes: int
    threads: int


@dataclass(frozen=True)
class Schedule:
    cycles: float
    arguments: dict[str, int]  # of conv.h
    workspace_bytes: int  # of each thread
    partial_bytes: int  # the weight gradient's sums
    packed_bytes: int


def schedule(p: Problem, method: Method, target: Target) -> Schedule:
    """The best of the divisions that are worth trying."""
    if method.planner:
        return method.planner(p, method, target)
    planner = _Planner(p, method, target)
    options = planner.weight_gradients() if p.is_weight_grad else planner.convolutions()
    return planner.complete(*min(options, key=lambda option: option[0]))


class _Division(NamedTuple):
    band_parts: int
    panel_parts: int
    chunk_blocks: int
    unit_bands: int
    prefetch: bool = False
    shares_sites: bool = False  # a weight gradient gathers all of x once, for all threads
    packs_late: bool = False  # each chunk of a panel just before its GEMM


def _even_splits(count: int) -> list[int]:
    """The numbers of parts at which the largest part of `count` things gets smaller."""
    return sorted({ceil_div(count, size) for size in range(1, count + 1)})


class _Planner:
    def __init__(self, p: Problem, method: Method, target: Target) -> None:
        self.p, self.method, self.target = p, method, target
        self.vector_bytes = 4 * target.lanes
        self.channel_blocks = ceil_div(p.channels, target.lanes)
        self.filter_blocks = ceil_div(p.filters, target.lanes)
        self.panels = ceil_div(self.filter_blocks, method.sparse_panel or target.panel_vectors)
        self.panel_vectors = ceil_div(self.filter_blocks, self.panels)
        self.bands = p.samples * method.bands
        self.depth = method.points * method.depth_taps  # for each channel
        self.budget = (L2_SHARE_FOR_SUMS if p.is_weight_grad else L2_SHARE) * target.l2_bytes
        self.fetch_cycles = self.vector_bytes / BYTES_PER_CYCLE
        self.pixels_per_site = p.out_size[0] * p.out_size[1] / (method.bands * method.band_sites)

    def _unit_bands(self, room_bytes: float, site_bytes: int, bands: int, least_sites: int) -> int:
        band_sites = self.method.band_sites
        if self.method.points > 1:  # short GEMMs would cost more than spilling from L2 does
            most = round(UNIT_TILES * (1 + self.p.is_weight_grad) / band_sites)
        else:
            fitting = int(min(room_bytes // site_bytes, MOST_SITES)) // band_sites
            most = max(fitting, round(least_sites / band_sites))
        return ceil_div(bands, ceil_div(bands, max(most, 1)))

    def _trip_cycles(self, scratch_bytes: float) -> float:
        """To read or write a vector of scratch memory that is too large for L2."""
        in_l3 = min(1, L3_SHARE_BYTES / scratch_bytes)
        return self.vector_bytes * (in_l3 / L3_BYTES_PER_CYCLE + (1 - in_l3) / BYTES_PER_CYCLE)

    def _spill_cycles(self, site_bytes: int, unit_sites: int) -> float:
        """For each site, where a unit is too large to stay in L2."""
        excess = (unit_sites * site_bytes - self.budget) / self.target.l2_bytes
        vectors = min(max(excess, 0), 1) * site_bytes / self.vector_bytes
        return 2 * vectors * self._trip_cycles(unit_sites * site_bytes)

    def convolutions(self) -> Iterator[tuple[float, _Division]]:
        p, m, threads = self.p, self.method, self.target.threads
        site_bytes = (
            4 * self.depth * p.channels + m.site_results * self.panel_vectors * self.vector_bytes
        )
        packed_vectors = self.depth * p.channels * self.filter_blocks
        storing = self._trip_cycles(packed_vectors * self.vector_bytes / threads)
        packing = packed_vectors * (PACKING_CYCLES + storing) / threads
        for panel_parts in (n for n in _even_splits(self.panels) if n <= threads):
            band_parts = min(threads // panel_parts, self.bands)
            bands = ceil_div(self.bands, band_parts)
            blocks = self.filter_blocks * ceil_div(self.panels, panel_parts) / self.panels
            filter_vectors = self.depth * p.channels * blocks
            room = self.budget - filter_vectors * self.vector_bytes
            streamed = room < 12 * site_bytes
            if streamed:  # a wide panel takes longer to fetch
                least = STREAMED_SITES * (3 if m.sparse_panel else 1)
                unit_bands = self._unit_bands(self.budget, site_bytes, bands, least)
            else:
                unit_bands = self._unit_bands(room, site_bytes, bands, 12)
            unit_sites = unit_bands * m.band_sites
            multiply = filter_vectors * FMA_CYCLES * m.time_share
            if streamed:  # each unit fetches the filters, which prefetching partly hides
                trip = self._trip_cycles(filter_vectors * self.vector_bytes)
                fetch = filter_vectors * trip / unit_sites
                multiply = max(multiply, fetch) + 0.3 * min(multiply, fetch)
            site = (
                multiply
                + m.points * blocks * BLOCK_CYCLES
                + self.channel_blocks * (m.gather_cycles + self.pixels_per_site * self.fetch_cycles)
                + blocks * m.finish_cycles
                + self._spill_cycles(site_bytes, unit_sites)
            )
            division = _Division(band_parts, panel_parts, self.channel_blocks, unit_bands, streamed)
            yield packing + site * bands * m.band_sites, division
            if p.is_trained and m.points > 1 and not m.planner:
                yield self._packing_late(band_parts, panel_parts, blocks)

    def _packing_late(
        self, band_parts: int, panel_parts: int, blocks: float
    ) -> tuple[float, _Division]:
        """A panel's results and a chunk's filters stay in L2, and the sites stream past them."""
        m, bands = self.method, ceil_div(self.bands, band_parts)
        row_bytes = m.points * self.panel_vectors * self.vector_bytes
        rows = int(L2_SHARE_FOR_CHUNKS * self.target.l2_bytes / row_bytes)
        unit_bands = ceil_div(bands, ceil_div(bands, max(rows // m.band_sites, 1)))
        chunk_blocks = max(rows // self.target.lanes // 2 * 2, 1)
        filter_vectors = self.depth * self.p.channels * blocks
        site = (
            filter_vectors * (FMA_CYCLES + PACKING_CYCLES / (unit_bands * m.band_sites))
            + m.points * blocks * ceil_div(self.channel_blocks, chunk_blocks) * 2 * BLOCK_CYCLES
            + self.channel_blocks
            * (m.gather_cycles + (m.points + self.pixels_per_site) * self.fetch_cycles)
            + blocks * m.finish_cycles
        )
        division = _Division(band_parts, panel_parts, chunk_blocks, unit_bands, packs_late=True)
        return site * bands * m.band_sites, division

    def weight_gradients(self) -> Iterator[tuple[float, _Division]]:
        p, m, threads = self.p, self.method, self.target.threads
        fetch = self.pixels_per_site * self.fetch_cycles
        if m.points > 1 and self.bands * m.band_sites <= MOST_SHARED_TILES:
            yield self._sharing_sites()
        for chunks in [1] if m.planar else _even_splits(self.channel_blocks):
            chunk_blocks = ceil_div(self.channel_blocks, chunks)
            if chunk_blocks * self.target.lanes > MOST_CHUNK_CHANNELS and not m.planar:
                continue
            rows = self.depth * min(chunk_blocks * self.target.lanes, p.channels)
            site_bytes = 4 * rows + m.points * self.panel_vectors * self.vector_bytes
            for panel_parts in _even_splits(self.panels):
                blocks = self.filter_blocks * ceil_div(self.panels, panel_parts) / self.panels
                room = self.budget - rows * blocks * self.vector_bytes
                spilled = room < 16 * site_bytes
                blocks_of_work = chunks * panel_parts
                for wanted in {
                    min(n, self.bands) for n in (1, threads, max(1, threads // blocks_of_work))
                }:
                    unit_bands = self._unit_bands(
                        self.budget / 4, site_bytes, ceil_div(self.bands, wanted), DEPTH_STEP
                    )
                    unit_sites, units = unit_bands * m.band_sites, ceil_div(self.bands, unit_bands)
                    steps = max(1, round(unit_sites / DEPTH_STEP))
                    band_parts = parts_for(units * steps, wanted, units)
                    bands = ceil_div(self.bands, band_parts)
                    trip = self._trip_cycles(rows * blocks * self.vector_bytes) * spilled
                    per_sum = 2 * (BLOCK_CYCLES + trip)
                    site = (
                        rows * blocks * (FMA_CYCLES * m.time_share + per_sum / unit_sites)
                        + chunk_blocks * (m.gather_cycles + fetch * (not m.planar))
                        + blocks * (m.points * 3 + fetch / (4 if p.y_is_pooled else 1))
                        + self._spill_cycles(site_bytes, unit_sites)
                    )
                    rounds = ceil_div(blocks_of_work * band_parts, threads)
                    sums = self.depth * p.channels * self.filter_blocks
                    trips = 2 * band_parts if band_parts > 1 or spilled else 0
                    collecting = sums * (8 + trips * self.fetch_cycles) / threads
                    division = _Division(band_parts, panel_parts, chunk_blocks, unit_bands)
                    yield rounds * site * bands * m.band_sites + collecting, division

    def _sharing_sites(self) -> tuple[float, _Division]:
        """A chunk's sums for one panel are complete at once, and are stored from L2."""
        m, threads, sites = self.method, self.target.threads, self.bands * self.method.band_sites
        row_bytes = m.points * self.panel_vectors * self.vector_bytes
        rows = int(L2_SHARE_FOR_CHUNKS / 2 * self.target.l2_bytes / row_bytes)
        chunk_blocks = max(rows // self.target.lanes // 2 * 2, 1)
        blocks = self.filter_blocks * ceil_div(self.panels, threads) / self.panels
        fetch = (m.points + self.pixels_per_site) * self.fetch_cycles
        cycles = (
            self.depth * self.p.channels * blocks * (sites * FMA_CYCLES + BLOCK_CYCLES + 8)
            + sites * self.channel_blocks * (m.gather_cycles + 2 * fetch) / threads
            + sites * blocks * (m.points * 3 + fetch)
        )
        return cycles, _Division(1, self.panels, chunk_blocks, self.bands, shares_sites=True)

    def _memo_vectors(self, sites: int, window: int, panel_parts: int) -> int:
        """A bound on microkernel.h's `memo` of a unit. Only a second panel could use one."""
        m, lanes = self.method, self.target.lanes
        if not (m.sparse_panel or m.bf16) or self.panels == panel_parts:
            return 0
        rows, depth = (window, sites) if self.p.is_weight_grad else (sites, window)
        if m.bf16:  # a vector for each tile of a row
            return 1 + round_up(rows, lanes) * (depth // (2 * lanes) + m.site_results)
        masks = rows * (depth // SPARSE_K_BLOCK + m.site_results) + lanes
        return 1 + ceil_div(8 * masks, self.vector_bytes)

    def complete(self, cycles: float, division: _Division) -> Schedule:
        """Lay out a thread's workspace. Odd strides, in vectors, spread over the cache's sets."""
        p, m, lanes = self.p, self.method, self.target.lanes
        channels = min(division.chunk_blocks * lanes, p.channels)
        depth, sites = m.depth_taps * channels, division.unit_bands * m.band_sites
        if m.planar:
            site_stride, depth_stride = 1, (ceil_div(sites, lanes) + 1 | 1) * lanes
            point_vectors = depth * depth_stride // lanes
        else:
            site_vectors, depth_stride = ceil_div(depth + -channels % lanes, lanes), 1
            if site_vectors % 2 or 4 * depth > SHORT_SITE_BYTES:
                site_vectors, point_vectors = site_vectors | 1, sites * (site_vectors | 1) | 1
            else:  # whole cache lines
                point_vectors = 2 * (sites * site_vectors // 2 | 1)
            site_stride = site_vectors * lanes
        chunks = ceil_div(p.channels, channels)
        all_sites = chunks * m.points * point_vectors
        results_at = all_sites if division.packs_late else m.points * point_vectors
        filters_at = results_at + self.panel_vectors * ((sites + 1) * m.site_results + 1) + m.points
        spare_at = filters_at + division.packs_late * self.depth * channels * self.panel_vectors
        spare_vectors = m.spare_vectors + m.spare_vectors_per_band * division.unit_bands
        memo_at = spare_at + spare_vectors
        memo_vectors = self._memo_vectors(sites, depth, division.panel_parts)
        workspace_vectors = memo_at + memo_vectors
        task_blocks = ceil_div(self.panels, division.panel_parts) * self.panel_vectors
        task_vectors = self.depth * channels * task_blocks
        tasks = division.band_parts * ceil_div(p.channels, channels) * division.panel_parts
        sums = (self.target.threads if division.band_parts == 1 else tasks) * task_vectors
        shared_at = round_up(sums, 2) * division.shares_sites
        sums = shared_at + all_sites if shared_at else sums
        return Schedule(
            cycles,
            {
                **{name: getattr(division, name) for name in division._fields[:-2]},
                "shared_at": shared_at,
                "filters_at": filters_at * division.packs_late,
                "memo_at": memo_at if memo_vectors else 0,
                "bands": m.bands,
                "band_sites": m.band_sites,
                "panels": self.panels,
                "site_stride": site_stride,
                "depth_stride": depth_stride,
                "point_stride": point_vectors * lanes,
                "task_vectors": task_vectors,
                "results_at": results_at,
                "spare_at": spare_at,
            },
            workspace_vectors * self.vector_bytes,
            sums * self.vector_bytes if p.is_weight_grad else 0,
            0
            if division.packs_late
            else self.depth * p.channels * self.filter_blocks * self.vector_bytes,
        )
