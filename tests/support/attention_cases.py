"""Inputs for `KvInject`, and what it must give, worked out one query at a time from the positions of the keys."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from dflash_trt.ops.attention import attention, pages
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, Layout, as_bits

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@dataclass
class Case:
    spec: AttentionSpec
    caches: list
    keys: Rows
    values: torch.Tensor
    first_row: torch.Tensor
    queries: Rows
    layout: Layout

    def run(self, module, device="cpu", unused=0.0):
        """The caches and the result. Rows that are neither committed nor written hold `unused`."""
        is_unused = torch.arange(self.caches[0].shape[2]) >= self.first_row[:, None]
        caches = [cache.masked_fill(is_unused[:, None, :, None], unused).to(device) for cache in self.caches]

        def moved(parts):
            return type(parts)(*(part.to(device) if torch.is_tensor(part) else part for part in vars(parts).values()))

        if self.spec.paged:
            caches = in_shuffled_pages(caches, self.spec.rounded, 64 if caches[0].shape[2] > 128 else 32)
        layout = replace(moved(self.layout), mask=lambda: self.layout.mask().to(device))
        rest = (self.values.to(device), self.first_row.to(device), moved(self.queries), layout)
        attended = module.kv_inject(self.spec, caches, moved(self.keys), *rest)
        if self.spec.paged:
            end, span = self.first_row.to(device) + self.values.shape[1], self.caches[0].shape[2]
            is_junk = (torch.arange(span, device=device) >= end[:, None])[:, None, :, None]
            words = [pages.read(pool, caches[2], 0, span).masked_fill(is_junk, 0) for pool in caches[:2]]
            caches = [pages.from_words(own, attended.dtype, self.spec.rounded) for own in words]
        return [*(cache.cpu().nan_to_num(0) for cache in caches), attended.cpu()]


def in_shuffled_pages(caches, rounded, page_rows=32):
    """Two pools and their table."""
    padded = [F.pad(cache, (0, 0, 0, -cache.shape[2] % page_rows), value=torch.nan) for cache in caches]
    pools = [pages.as_words(own, rounded).unflatten(2, (-1, page_rows)).transpose(1, 2).flatten(0, 1) for own in padded]
    order = torch.randperm(len(pools[0]), generator=torch.Generator().manual_seed(0)).to(pools[0].device)
    return [*(pool[order].contiguous() for pool in pools), order.argsort().int().view(len(caches[0]), -1)]


def make_case(seed, positions, rows, dtype=torch.float32, size=16, group=2, window=0, ring=False, context=0, **more):
    """`rows` queries in a random tree, or in a chain if there are over 32, after up to `context` rows of taps."""
    rng, slots, kv_heads = torch.Generator().manual_seed(seed), len(positions), 2
    spec = AttentionSpec(1e-6 if more.get("norm", True) else 0, size**-0.5, window, ring)
    position, first_query = torch.tensor(positions), torch.randint(context + 1, (slots,), generator=rng)
    first_row = position.clamp(max=window) if ring else position
    cache_rows = int(first_row.max()) + context + rows + 5

    def random(*shape):
        return torch.randn(*shape, generator=rng).to(dtype)

    def rows_of(heads):
        angles = torch.rand(*heads.shape[:2], more.get("turned", size) // 2, generator=rng) * 6
        weight = torch.rand(size, generator=rng) + 0.5 if spec.epsilon else None
        return Rows(heads, angles.cos().to(dtype), angles.sin().to(dtype), weight)

    key, value = random(slots, context + rows, 2 * kv_heads, size).chunk(2, dim=2)  # as a fused projection leaves them
    sees, depth = torch.eye(rows, dtype=torch.bool).repeat(slots, 1, 1), torch.zeros(slots, rows, dtype=torch.long)
    mask = torch.zeros(slots, 1, rows, cache_rows, dtype=torch.bool)
    for slot in range(slots):
        for row in range(1, rows):
            parent = row - 1 if rows > 32 else int(torch.randint(row, (), generator=rng))
            sees[slot, row] |= sees[slot, parent]
            depth[slot, row] = depth[slot, parent] + 1
        start, taps = positions[slot], int(first_query[slot])
        held = {at % window if ring else at: at for at in range(start)}  # a later position replaces an earlier
        held |= {int(first_row[slot]) + row: start + row for row in range(taps)}
        for row in range(rows):
            ancestors = sees[slot, row].nonzero()[:, 0].tolist()
            own = {int(first_row[slot]) + taps + other: start + taps + int(depth[slot, other]) for other in ancestors}
            here = start + taps + int(depth[slot, row])
            mask[slot, 0, row, [place for place, at in (held | own).items() if not window or here - at < window]] = True
    if window:
        sees &= depth[:, :, None] - depth[:, None] < window
    caches = [random(slots, kv_heads, cache_rows, size) for _ in range(2)]
    layout = Layout(position, first_query, depth, as_bits(sees), lambda: mask)
    return Case(
        spec, caches, rows_of(key), value, first_row, rows_of(random(slots, rows, kv_heads * group, size)), layout
    )


def assert_equals_torch(case, found):
    for ours, theirs in zip(found, case.run(attention), strict=True):
        torch.testing.assert_close(ours.float(), theirs.float(), atol=TOLERANCES[theirs.dtype], rtol=0)
