// The order in which Hopper's persistent products take their tiles.
#pragma once

#include "cuda/common/elements.cuh"

namespace ortgdn::cuda {

struct TilePlace {
  unsigned row, token;  // in tiles
};

// Tiles that run at once lie in a band of tokens, which stays in L2 while all rows pass.
ORTGDN_DEVICE TilePlace InBands(unsigned tile, unsigned row_tiles, unsigned token_tiles,
                                unsigned band_tiles) {
  const unsigned band = tile / (row_tiles * band_tiles) * band_tiles;
  const unsigned width = min(band_tiles, token_tiles - band), rest = tile - band * row_tiles;
  return {rest / width, band + rest % width};
}

}  // namespace ortgdn::cuda
