// The kernel that planning/line_kernel.py describes. block_source.py defines its constants, moves and program.
// kLanes threads hold one block of a row, in kSteps chunks each, so that x is read once.
#include <grid.cuh>
#include <held_values.cuh>

// A thread's chunks lie kLanes apart. Past x's edges it takes the last one again, which changes no maximum.
struct Line {
  const Tile& tile;
  const Index* sizes;

  __device__ Index row() const { return tile.origin[kSwizzled] + threadIdx.x / kLanes; }
  __device__ Index column(int step) const { return tile.origin[kFree] + (step * kLanes + threadIdx.x % kLanes) * kSub; }
  __device__ bool has(int step, Index rows) const { return row() < rows && column(step) < sizes[kFree]; }

  __device__ Corner chunk(int step) const {
    return {tile, min(row(), sizes[kSwizzled] - 1), min(column(step), sizes[kFree] - kSub), nullptr};
  }
};

template <class Move> struct Operand {
  const typename Move::Tensor& tensor;
};

template <class Move> struct Input : Operand<Move> {
  using Base = Lines<Move>;
  typename Base::Access held[kSteps][1][Base::kAccesses];

  __device__ void load(const Line& line) {
    FOR_RANGE(step, 0, kSteps) FOR_RANGE(access, 0, Base::kAccesses)
      held[step][0][access] = Base::load(this->tensor, line.chunk(step), 0, access * Move::kVector);
  }

  __device__ auto at(int step, int column) const { return Base::at(held[step], 0, column); }
  __device__ void store(const Line&, int) const {}
};

template <class Move> struct Output : Operand<Move> {
  using Base = Lines<Move>;
  typename Move::Value values[kSub];

  __device__ void load(const Line&) const {}
  __device__ auto& at(int, int column) { return values[column]; }

  __device__ void store(const Line& line, int step) const {
    if (!line.has(step, line.sizes[kSwizzled])) return;
    FOR_RANGE(access, 0, Base::kAccesses) {
      bool isInside = true;
      auto* to = Base::find(this->tensor, line.chunk(step), 0, access * Move::kVector, isInside);
      storeGlobal((void*)to, Base::Access::packing(values + access * Move::kVector).word());
    }
  }
};

__device__ inline int lineMaximum(int own, char* words) {
  if constexpr (kLanes > 32) return blockMaximum(own, words);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) own = max(own, __shfl_xor_sync(~0u, own, distance));
  return own;
}

// Rows from `used` on are zeros, as is the padding that `rows` includes. The scales have more padding, which is ones.
template <class... Operands>
__device__ __forceinline__ void quantizeLines(const Index* sizes, Index used, Index rows, const Strided& data,
                                              const Strided& scales, float floor, const Program& program,
                                              Operands... operands) {
  alignas(1024) extern __shared__ char array[];
  Index padded[kRank];
  FOR_RANGE(axis, 0, kRank) padded[axis] = axis == kSwizzled ? rows : sizes[axis];
  const Tile tile = findTile(padded, array, blockIdx.x);
  const Line line{tile, sizes};
  (operands.load(line), ...);
  HeldValues values = {};
  unsigned largest = 0;
  FOR_RANGE(step, 0, kSteps) {
    values.computeRow(step, line.row() < min(used, sizes[kSwizzled]), program, operands...);
    (operands.store(line, step), ...);
    largest = HeldValues::larger(largest, values.largestInRow(step));
  }
  Scale scale = scaleOf(lineMaximum(HeldValues::largerHalf(largest), array), floor);
  char* to = data.data + (matrixAt(data, tile) + line.row() * data.strides[kSwizzled]);
  FOR_RANGE(step, 0, kSteps) {
    float scaled[kSub];
    FOR_RANGE(column, 0, kSub) scaled[column] = times(values.at(step, column), scale.factor);
    storeGlobalIf(line.has(step, rows), to + line.column(step), Vector<Fp8, kSub>::packing(scaled).word());
  }
  Index block = tile.origin[kFree] / (kLanes * kSteps * kSub);
  Index place = matrixAt(scales, tile) + line.row() * scales.strides[kSwizzled] + block * scales.strides[kFree];
  if (threadIdx.x % kLanes == 0 && line.row() < scales.sizes[kSwizzled])
    storeGlobal((float*)scales.data + place, line.row() < rows ? scale.stored : 1.f);
}
