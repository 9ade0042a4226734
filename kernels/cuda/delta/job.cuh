// Where the chunked kernels find one head of one request within a window.
#pragma once

#include "cuda/delta/chunked.cuh"

namespace ortgdn::cuda {

// The matrix that holds q (section 0), k or v.
ORTGDN_ANYWHERE Rows ScanInput(const Recurrence& p, const Pass& pass, int section) {
  const DeltaParams& d = p.delta;
  if (!p.mixer) return section == 0 ? d.query : section == 1 ? d.key : d.value;
  return {Advance(pass.activations, d.type, section * d.heads.KeyWidth()), p.conv.channels};
}

struct Job {
  const Recurrence& p;
  const Pass& pass;
  int request, head, key_head;
  Request r;
  Span span{};  // empty if there is nothing to do

  static int64_t Count(const Recurrence& p, const Pass& pass) {
    return int64_t{pass.window.requests} * p.delta.heads.value_heads;
  }

  // The index-th of Count.
  static ORTGDN_DEVICE Job At(const Recurrence& p, const Pass& pass, unsigned index) {
    const unsigned heads = p.delta.heads.value_heads;
    return Job(p, pass, pass.window.RequestOf(p.delta.batch, 0) + index / heads, index % heads);
  }

  ORTGDN_DEVICE Job(const Recurrence& p, const Pass& pass, int request, int head)
      : p(p), pass(pass), request(request), head(head), key_head(head / p.delta.heads.Group()) {
    const Batch& batch = p.delta.batch;
    if (request >= batch.requests) return;
    r = batch[request];
    if (r.length > pass.share.longest_short) span = pass.window.SpanOf(batch, request, r);
  }

  // Whether the short kernel has done this job after all (see Share).
  ORTGDN_DEVICE bool Taken() const {
    const uint8_t* taken = pass.share.taken;
    return taken && taken[int64_t{request} * p.delta.heads.value_heads + head];
  }

  // From here on, n counts the span's chunks.
  ORTGDN_DEVICE int Remaining(int n) const { return r.length - (span.first + n) * kChunk; }
  ORTGDN_DEVICE int64_t TokenRow(int n) const { return r.start + (span.first + n) * kChunk; }
  ORTGDN_DEVICE int64_t InputRow(int n) const {
    return p.mixer ? (span.cell + n) * kChunk : TokenRow(n);
  }
  ORTGDN_DEVICE int InputColumn(int section) const {
    return (section == 2 ? head : key_head) * kHeadSize;
  }
  ORTGDN_DEVICE Record& RecordOf(int n) const {
    return pass.records[int64_t{span.cell + n} * p.delta.heads.value_heads + head];
  }
  ORTGDN_DEVICE bool Resumes() const { return span.first > 0; }
  ORTGDN_DEVICE int64_t CarryOffset() const {
    const int lane = p.delta.batch.offsets ? 0 : request - pass.window.first_request;
    return p.delta.heads.StateOffset(lane, head);
  }
};

}  // namespace ortgdn::cuda
