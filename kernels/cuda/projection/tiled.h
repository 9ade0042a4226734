// A launch of the tiled kernel (see tiled.cu).
#pragma once

#include "cuda/projection/panel.h"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

inline constexpr int kTeamTokens = 32;

// How blocks and warps divide a product.
struct Tiling {
  int slabs;         // a block's rows, for the largest matrix
  int token_teams;   // its tokens, in teams of kTeamTokens
  int column_teams;  // 1, 2 or 4 warps share each step of a pair of slabs
  int split;         // blocks of a cluster share the steps
  int stages;
};

Tiling ChooseTiling(const Product& p, const Panels& panels, const Queue& queue);
void RunTiled(const Product& p, const Panels& panels, const Tiling& tiling, const Queue& queue);

}  // namespace ortgdn::cuda
