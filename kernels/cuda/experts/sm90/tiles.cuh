// What the two sides of the grouped product agree on: the order of the tiles, the rings, and which
// lane takes which rows.
#pragma once

#include "cuda/common/stage_ring.cuh"
#include "cuda/experts/sm90/gemm_grouped.h"

namespace ortgdn::cuda {

using GroupedBarriers = RingBarriers<kGroupedStages>;

// The next slab.
ORTGDN_DEVICE char* TakeSlab(const GroupedGemm& g, char* ring, int& slab) {
  char* const data = ring + g.stages * g.stage_bytes + slab * g.slab_bytes;
  if (++slab == g.slabs) slab = 0;
  return data;
}

struct GroupedTile {
  PairGroup group;
  int row_tile;
};

// A block's tiles. They are sorted by size, so dealing them back and forth gives even shares. Half
// of the blocks begin with the small ones, which need the memory while the others do not.
class GroupedTiles {
 public:
  ORTGDN_DEVICE explicit GroupedTiles(const GroupedGemm& g)
      : g(g),
        words_(reinterpret_cast<const int*>(g.groups) + Lane() % 4),
        tiles_(Uniform(__ldcg(g.group_count)) * g.row_tiles) {
    const unsigned full = tiles_ / gridDim.x;
    left_ = full + (Tile(full) < tiles_);
    round_ = Rises() ? left_ - 1 : 0;
    Fetch();
  }

  ORTGDN_DEVICE bool Any() const { return left_ > 0; }

  ORTGDN_DEVICE GroupedTile Take() {
    const GroupedTile tile{{Word(0), Word(1), Word(2), Word(3)},
                           static_cast<int>(Tile(round_) % g.row_tiles)};
    round_ += Rises() ? -1 : 1, --left_;
    Fetch();
    return tile;
  }

 private:
  ORTGDN_DEVICE bool Rises() const { return 2 * blockIdx.x >= gridDim.x; }
  ORTGDN_DEVICE unsigned Tile(unsigned round) const {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }
  // A lane loads one word. The compiler would wait at once for a load that is the same in all.
  ORTGDN_DEVICE void Fetch() {
    if (Any()) next_ = __ldcg(words_ + 4 * (Tile(round_) / g.row_tiles));
  }
  ORTGDN_DEVICE int Word(int i) const { return __shfl_sync(kWholeWarp, next_, i); }

  const GroupedGemm& g;
  const int* const words_;
  const unsigned tiles_;
  int left_, round_, next_;
};

// A lane multiplies two rows of each half, one in each of two products. With SwiGLU, their outputs
// are neighbours in Sorted's order; without, all four are neighbours. Either way neighbouring quads
// read different banks.
ORTGDN_DEVICE unsigned RowInHalf(bool swiglu, unsigned warp, unsigned product, unsigned quad) {
  return swiglu ? quad / 2 * 32 + warp / 2 * 8 + warp % 2 * 2 + quad % 2 + 4 * product
                : 16 * warp + 2 * quad + (product ^ quad % 2);
}

ORTGDN_DEVICE unsigned SlabRow(unsigned warp, unsigned product, unsigned half, unsigned quad) {
  return 32 * warp + 16 * product + 8 * half + quad;
}

}  // namespace ortgdn::cuda
