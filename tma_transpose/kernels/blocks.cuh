// The kernel that planning/block_kernel.py describes. block_source.py defines its constants, layouts and program.
// A block takes a tile of 128 x 128, finds its scales, and writes it as fp8 in one or both layouts.
#include <block_side.cuh>

// The first that ends after this row. Whatever the offsets hold, its number is at most their count, and it has the row.
__device__ inline Group groupOf(const Strided& offsets, Index row, Index rows) {
  Group group{0, 0, rows};
  for (Index high = offsets.sizes[0]; group.number < high;) {
    Index middle = (group.number + high) / 2, offset = offsetAt(offsets, middle);
    if (offset > row) high = middle, group.end = min(group.end, offset);
    else group.number = middle + 1, group.start = max(group.start, offset);
  }
  return group;
}

template <class... Layouts> struct Quantizer : Side<Layouts>... {
  const Strided& offsets;
  Index rows;  // with the padding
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

  // The padding goes with the group of x's last row.
  __device__ Group wholeTiles(const Tile& tile, Index unpadded) const {
    Group group = groupOf(offsets, min(tile.origin[kSwizzled], unpadded - 1), rows);
    group.end = group.end < unpadded ? group.end : rows;
    require(group.start % kSide == 0 && (group.end % kSide == 0 || group.end == rows), CUT_BLOCK);
    return group;
  }

  // A join has its parts in place of a program, and they have the inputs.
  template <class Program, class... Operands>
  __device__ __forceinline__ void take(const Tile& tile, const Index* sizes, bool isUngrouped, const Program& program,
                                       Operands&... operands) const {
    (operands.load(tile), ...);
    if constexpr (!kMeasures) EACH_SIDE(fetchCutSectors(tile));
    Group group;
    if constexpr ((Layouts::kIsApart || ...)) group = wholeTiles(tile, sizes[kSwizzled]);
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
      EACH_SIDE(storeStaged(tile, group));
    }
  }

  __device__ void clear() const { EACH_SIDE(clearMaxima()); }

  __device__ void finish() const {
    if constexpr (kWasMeasured) EACH_SIDE(storeMeasuredScales(floor));
    if constexpr (kWasMeasured && kGap > 0) EACH_SIDE(clearGaps(offsets));
  }
};

template <class T> __device__ inline void exchange(T& a, T& b) {
  T first = a;
  a = b, b = first;
}

// `sizes` are x's. Where maxima go by group, each group's part of a tile is a tile of its own.
template <class Sides, class Program, class... Operands>
__device__ __forceinline__ void quantizeTile(const Index* sizes, Index columns, bool walksDown, const Sides& quantizer,
                                             const Program& program, Operands... operands) {
  alignas(1024) extern __shared__ char array[];
  Index padded[kRank];
  FOR_RANGE(axis, 0, kSwizzled) padded[axis] = sizes[axis];
  padded[kSwizzled] = walksDown ? columns : quantizer.rows, padded[kFree] = walksDown ? quantizer.rows : columns;
  // A second pass walks backwards, and so finds the end of the first in L2.
  Tile tile = findTile(padded, array, kWasMeasured ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (walksDown) exchange(tile.origin[kSwizzled], tile.origin[kFree]), exchange(tile.rows, tile.columns);
  if constexpr (kGrouped) {
    Index last = tile.origin[kSwizzled] + tile.rows, groups = quantizer.offsets.sizes[0];
    for (; tile.origin[kSwizzled] < last; tile.origin[kSwizzled] += tile.rows) {
      Group group = groupOf(quantizer.offsets, tile.origin[kSwizzled], last);
      tile.origin[0] = min(group.number, groups - 1), tile.rows = group.end - tile.origin[kSwizzled];
      quantizer.take(tile, sizes, group.number == groups, program, operands...);
      __syncthreads();
    }
  } else {
    quantizer.take(tile, sizes, false, program, operands...);
  }
  quantizer.finish();
}
