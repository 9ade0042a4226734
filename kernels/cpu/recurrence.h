// The gated delta rule for one request and the value heads of one key head.
#pragma once

#include <vector>

#include "cpu/gates.h"
#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {

// Subclasses supply q, k and v and take the outputs, a chunk at a time.
class Recurrence : public Job {
 public:
  // `index` counts the key heads of all requests.
  Recurrence(const DeltaParams& params, int64_t index);

  bool RunSlice() final;

 protected:
  // Tokens count from the request's start. `values` has the heads of the group side by side.
  virtual void Produce(int first_token, int tokens, Target queries, Target keys, Target values) = 0;
  virtual void Consume(int first_token, int tokens, Source outputs) = 0;
  // Calls `Expect` for the memory that those two will touch.
  virtual void Announce(int first_token, int tokens) = 0;
  void Expect(Source matrix, int rows, int64_t columns);

  const DeltaParams& p_;
  const Primitives& simd_ = Simd();
  const int64_t request_index_;
  const Request request_;
  const int key_head_, first_head_, group_width_;
  const int chunk_;  // tokens in a full chunk

 private:
  void RunChunk(int tokens);
  void AdvanceHead(int member, const Probes& probes, const Gram& gram, Lookahead& lookahead);
  void LoadPanel(int head, int first_column, int columns, Target panel) const;
  void StorePanel(int head, int first_column, int columns, Source panel) const;
  Target StatePanel(const void* states, int head, int first_column) const;
  // Copies the chunk's captured rows into a section of the capsule.
  void Capture(Source rows, int tokens, int64_t columns, int64_t offset, int64_t entry_width) const;

  const CapsuleLayout capsule_;
  const int captured_, panels_per_head_;
  int position_ = 0;
  Gates gates_;
  Scratch probes_, deltas_;
  // A head's last panel may run on into the next head, whose own outputs then replace the excess.
  Scratch values_, outputs_;
  // All panels of the group; or just one, when each is finished in a single visit.
  Scratch state_;
  std::vector<const char*> expected_;
};

}  // namespace ortgdn::cpu
