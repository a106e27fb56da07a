// The kernel that planning/block_kernel.py describes. block_source.py defines its constants, layouts and program.
// A block takes a tile of 128 x 128, finds its scales, and writes it as fp8 in one or both layouts.
#include <block_side.cuh>

template <class... Layouts> struct Quantizer : Side<Layouts>... {
  float floor;
#define EACH_SIDE(call) (Side<Layouts>::call, ...)

  __device__ void measure(const Tile& tile, const Values& values, bool isUngrouped) const {
    if constexpr (kIsSquare) {
      int amax = blockMaximum(values.largest(), tile.shared);
      if (threadIdx.x == 0 && !isUngrouped) raiseGlobal(EACH_SIDE(maximum(tile)), amax);
    } else {
      EACH_SIDE(shareMaxima(tile, values));
      __syncthreads();
      EACH_SIDE(raiseLines(tile, isUngrouped));
    }
  }

  // Measured maxima are read before the values are needed, so that both are in flight together.
  __device__ float scaleFromMemory(const Tile& tile) const {
    if constexpr (kIsSquare) return scaleOf(loadGlobal<int>(EACH_SIDE(maximum(tile))), floor).factor;
    else return EACH_SIDE(scaleLines(tile, floor)), 0;
  }

  __device__ float scaleFromValues(const Tile& tile, const Values& values) const {
    if constexpr (kIsSquare) {
      Scale scale = scaleOf(blockMaximum(values.largest(), tile.shared), floor);
      if (threadIdx.x % kSide < 4) EACH_SIDE(storeTileScale(tile, scale.stored));  // it, and 3 of padding at most
      return scale.factor;
    } else {
      EACH_SIDE(shareMaxima(tile, values));
      __syncthreads();
      return EACH_SIDE(scaleLines(tile, floor)), 0;
    }
  }

  // A join has its parts in place of a program, and they have the inputs.
  template <class Program, class... Operands>
  __device__ __forceinline__ void take(const Tile& tile, const Index* sizes, bool isUngrouped, const Program& program,
                                       Operands&... operands) const {
    (operands.load(tile), ...);
    if constexpr (!kMeasures) EACH_SIDE(fetchCutSectors(tile));
    float factor = 0;
    if constexpr (kWasMeasured) factor = scaleFromMemory(tile);
    Values values;
    if constexpr (kHasParts) values.computeParts(tile, sizes, program, operands...);
    else FOR_RANGE(row, 0, kSub) values.computeRow(row, true, program, operands...);
    Tile filled = tile;  // without the padding. Any earlier, it would cost registers that the program needs.
    filled.rows = min(sizes[kSwizzled] - tile.origin[kSwizzled], Index(tile.rows));
    filled.columns = min(sizes[kFree] - tile.origin[kFree], Index(tile.columns));
    values.zeroOutside(filled);
    if constexpr (kMeasures) {
      measure(tile, values, isUngrouped);
    } else {
      (operands.store(filled), ...);
      if constexpr (!kWasMeasured) factor = scaleFromValues(tile, values);
      if constexpr (!kIsSquare) __syncthreads();
      Bytes bytes[2];
      FOR_RANGE(quarter, 0, 4)
        EACH_SIDE(cast(tile, values, factor, quarter / 2, quarter % 2, bytes[Layouts::kIsCrossing]));
      EACH_SIDE(storeOrStage(tile, bytes[Layouts::kIsCrossing], isUngrouped));
      if constexpr ((Side<Layouts>::kIsStaged || ...)) __syncthreads();
      EACH_SIDE(storeStaged(tile));
    }
  }

  __device__ void clear() const { EACH_SIDE(clearMaxima()); }
  __device__ void finish() const { if constexpr (kWasMeasured) EACH_SIDE(storeMeasuredScales(floor)); }
};

// The first group that ends after this row. Whatever the offsets hold, it is at most their count, and ends later.
__device__ inline Index groupOf(const Strided& offsets, Index row, Index& end) {
  Index low = 0, high = offsets.sizes[0];
  while (low < high) {
    Index middle = (low + high) / 2;
    int offset = loadGlobal<int>((int*)offsets.data + middle * offsets.strides[0]);
    if (offset > row) high = middle, end = min(end, Index(offset));
    else low = middle + 1;
  }
  return low;
}

// `sizes` are x's, and `rows` and `columns` include the padding. Each group's part of a tile is a tile of its own.
template <class Sides, class Program, class... Operands>
__device__ __forceinline__ void quantizeTile(const Index* sizes, Index rows, Index columns, const Strided* offsets,
                                             const Sides& quantizer, const Program& program, Operands... operands) {
  alignas(1024) extern __shared__ char array[];
  Index padded[kRank];
  FOR_RANGE(axis, 0, kRank) padded[axis] = axis == kFree ? columns : axis == kSwizzled ? rows : sizes[axis];
  // A second pass walks backwards, and so finds the end of the first in L2.
  Tile tile = findTile(padded, array, kWasMeasured ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if constexpr (kGrouped) {
    Index last = tile.origin[kSwizzled] + tile.rows;
    for (; tile.origin[kSwizzled] < last; tile.origin[kSwizzled] += tile.rows) {
      Index end = last, group = groupOf(*offsets, tile.origin[kSwizzled], end);
      tile.origin[0] = min(group, offsets->sizes[0] - 1), tile.rows = end - tile.origin[kSwizzled];
      quantizer.take(tile, sizes, group == offsets->sizes[0], program, operands...);
      __syncthreads();
    }
  } else {
    quantizer.take(tile, sizes, false, program, operands...);
  }
  quantizer.finish();
}
