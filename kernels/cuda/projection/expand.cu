// Writes a matrix's weights out in full, for cuBLASLt.
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/projection/codes.cuh"
#include "cuda/projection/scalar.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kEach = 4;  // pieces of eight weights, a thread of ExpandKernel

// Eight integer codes of a row. Making it starts the loads.
template <DType T, int kBits>
class IntegerPiece {
 public:
  IntegerPiece() = default;
  ORTGDN_DEVICE IntegerPiece(const WeightMatrix& w, unsigned row, int piece) {
    const int block = BlockOf(w, 8 * piece);
    codes_ = kBits == 8 ? static_cast<const uint2*>(w.Data(row))[piece]
                        : uint2{static_cast<const uint32_t*>(w.Data(row))[piece], 0};
    zero_ = ZeroPoint(w, row, block);
    scale_ = LoadBits(w.Scales(row), T, block);
  }

  ORTGDN_DEVICE uint4 Weights() const {
    using Format = Codes<T, kBits>;
    const float scale = Decode(scale_, T) * Format::kSumScale;
    return Format::Weights(codes_.x, codes_.y, Format::Offset(zero_), Pack<T>(scale, scale));
  }

 private:
  uint2 codes_;
  uint32_t zero_, scale_;
};

// The same for FP8, whose scales stay in float.
template <DType T>
class Fp8Piece {
 public:
  Fp8Piece() = default;
  ORTGDN_DEVICE Fp8Piece(const WeightMatrix& w, unsigned row, int piece)
      : codes_(static_cast<const uint2*>(w.Data(row))[piece]), scale_(w.Fp8Scale(row, 8 * piece)) {}

  ORTGDN_DEVICE uint4 Weights() const {
    using Format = Fp8Codes<DType::kFloat16>;
    float x[8];
    UnpackBlock<DType::kFloat16>(Format::Pairs(codes_.x, codes_.y), x);
    for (float& value : x) value *= scale_ * (1 << Format::kExponent);
    return PackBlock<T>(x);
  }

 private:
  uint2 codes_;
  float scale_;
};

// A warp takes 256 * kEach columns of one row.
template <typename Piece>
__global__ void __launch_bounds__(kThreads)
    ExpandKernel(const __grid_constant__ WeightMatrix w, uint4* output) {
  const unsigned pieces = w.columns / 8, warps_a_row = CeilDiv(pieces, 32 * kEach);
  const unsigned warp = GlobalThread() / 32, row = warp / warps_a_row;
  const unsigned first = warp % warps_a_row * 32 * kEach + Lane();
  TakeTurn();
  if (row >= w.rows) return;
  Piece held[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) held[i] = Piece(w, row, min(first + 32 * i, pieces - 1));
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + 32 * i >= pieces) break;
    output[int64_t{row} * pieces + first + 32 * i] = held[i].Weights();
  }
}

__global__ void __launch_bounds__(kThreads)
    GenericExpandKernel(const __grid_constant__ WeightMatrix w, DType type, void* output) {
  TakeTurn();
  for (int c = threadIdx.x; c < w.columns; c += kThreads) {
    Store(output, type, int64_t{blockIdx.x} * w.columns + c, Weight(w, blockIdx.x, c));
  }
}

}  // namespace

void Expand(const WeightMatrix& w, DType type, void* output, const Queue& queue) {
  if (!w.bits || w.columns % 8 || type == DType::kFloat32 || !Aligned(w.data, 8)) {
    return Launch(GenericExpandKernel, {w.rows, kThreads}, queue, w, type, output);
  }
  const Grid grid{CeilDiv(w.rows * CeilDiv(w.columns, 256 * kEach), kThreads / 32), kThreads};
  WithHalfType(type, [&](auto t) {
    Launch(w.IsFp8()     ? ExpandKernel<Fp8Piece<t()>>
           : w.bits == 4 ? ExpandKernel<IntegerPiece<t(), 4>>
                         : ExpandKernel<IntegerPiece<t(), 8>>,
           grid, queue, w, static_cast<uint4*>(output));
  });
}

}  // namespace ortgdn::cuda
