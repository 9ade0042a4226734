#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace ortgdn::cpu {

// The places of up to `most` scores, from the highest down. Of equal ones, the lower place wins.
inline std::vector<int> Ranking(const std::vector<float>& scores, size_t most) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto cut = order.begin() + std::min(most, order.size());
  std::partial_sort(order.begin(), cut, order.end(), [&](int a, int b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
  });
  order.erase(cut, order.end());
  return order;
}

}  // namespace ortgdn::cpu
