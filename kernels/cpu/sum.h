#pragma once

namespace ortgdn::cpu {

// Of term(0), term(1), ..., in several partial sums, which the compiler may keep in vectors.
template <typename Term>
float Sum(int count, Term term) {
  constexpr int kLanes = 16;
  float sums[kLanes] = {}, total = 0;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(i + lane);
  }
  for (; i < count; ++i) total += term(i);
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace ortgdn::cpu
