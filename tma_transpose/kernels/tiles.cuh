// The kernel that planning/tile_kernel.py describes. tile_source.py defines its constants, moves and program.
// A block takes one tile of the last two axes. Each thread takes sub-tiles of it, kWidth rows by kChunk columns.
// That beats ldmatrix.trans with stmatrix on large tensors, and a block for each tile beats a persistent pipeline.
#include <grid.cuh>

// Where it starts in the tile. Its sides divide the tensor's, so it lies inside whole or not at all.
struct SubTile {
  unsigned row, column;
  bool exists;
};

// Sub-tiles are dealt to lanes, then to warps and steps, along the free axis first each time.
__device__ inline SubTile findSubTile(const Tile& tile, int step) {
  constexpr unsigned warpsAcross = kTileFree / (kChunk * kLanesFree);
  unsigned warp = step * (kThreads / 32) + threadIdx.x % kThreads / 32, lane = threadIdx.x % 32;
  unsigned row = (warp / warpsAcross * (32 / kLanesFree) + lane / kLanesFree) * kWidth;
  unsigned column = (warp % warpsAcross * kLanesFree + lane % kLanesFree) * kChunk;
  return {row, column, int(row) < tile.rows && int(column) < tile.columns};
}

template <class Move> struct Operand {
  using Type = typename Move::Type;
  static constexpr bool kCrossing = Move::kIsCrossing;
  static constexpr bool kIsInterleaved = kInterleaved && kCrossing;

  const typename Move::Tensor& tensor;
  const TensorMap* map;

  __device__ Index inGlobal(const Tile& tile, SubTile sub, int line, int along) const {
    Index offset = matrixAt(tensor, tile), down = rowStride<Move>(tensor), across = columnStride<Move>(tensor);
    Index row = tile.origin[kSwizzled] + Index(sub.row), column = tile.origin[kFree] + Index(sub.column);
    offset += row * down + column * across;
    return offset + (kCrossing ? line * across + along * down : line * down + along * across);
  }

  // As TMA lays the tile out. A crossing one is cut into boxes, whose 16-byte pieces are swizzled by their line.
  __device__ char* inShared(const Tile& tile, SubTile sub, int line, int along) const {
    char* buffer = tile.shared + Move::kSharedOffset;
    if (!kCrossing) return buffer + ((sub.row + line) * kTileFree + sub.column + along) * sizeof(Type);
    unsigned boxRow = kIsInterleaved ? line * (kTileFree / kChunk) + sub.column / kChunk : sub.column + line;
    unsigned byte = (sub.row + along) * sizeof(Type), box = byte / Move::kRowBytes;
    unsigned phase = boxRow * Move::kRowBytes / 128 % (Move::kRowBytes / 16);
    return buffer + (box * kTileFree + boxRow) * Move::kRowBytes + (byte % Move::kRowBytes ^ phase * 16);
  }

  __device__ void copyBoxes(const Tile& tile) const {
    constexpr int axes = kRank + kIsInterleaved;
    int at[5] = {int(tile.origin[kCrossing ? kSwizzled : kFree]), int(tile.origin[kCrossing ? kFree : kSwizzled])};
    if (kIsInterleaved) at[1] /= kChunk;
    FOR_RANGE(axis, 0, kSwizzled) at[axes - 1 - axis] = tile.origin[axis];
    FOR_RANGE(box, 0, Move::kBoxes) {
      char* buffer = tile.shared + Move::kSharedOffset + box * kTileFree * Move::kRowBytes;
      if constexpr (Move::kIsOutput) storeBox<axes>(buffer, map, at);
      else loadBox<axes>(buffer, map, at, tile.shared + kBarrierOffset);
      at[0] += Move::kRowBytes / sizeof(Type);
    }
  }
};

template <class Move> struct Input : Operand<Move> {
  using Base = Lines<Move>;
  static constexpr bool kIsAhead = kLoadsAhead && !Move::kByTma;
  typename Base::Access held[kIsAhead ? kSteps : 1][Base::kLines][Base::kAccesses] = {};

  __device__ void load(const Tile& tile, int step) {
    SubTile sub = findSubTile(tile, step);
    if (!Move::kByTma && !sub.exists) return;
    Corner corner{tile, tile.origin[kSwizzled] + Index(sub.row), tile.origin[kFree] + Index(sub.column), nullptr};
    auto* data = (typename Move::Type*)this->tensor.data;
    FOR_RANGE(line, 0, Base::kLines) FOR_RANGE(access, 0, Base::kAccesses) {
      int along = access * Move::kVector;
      auto& to = held[kIsAhead ? step : 0][line][access];
      if constexpr (Move::kByTma) to = to.of(loadShared<typename Base::Word>(this->inShared(tile, sub, line, along)));
      else if constexpr (Move::kHasWindow) to = Base::load(this->tensor, corner, line, along);
      else to = to.of(loadGlobal<typename Base::Word>(data + this->inGlobal(tile, sub, line, along)));
    }
  }

  __device__ auto at(int step, int row, int column) const { return Base::at(held[kIsAhead ? step : 0], row, column); }

  __device__ void beginTile(const Tile& tile) const { if constexpr (Move::kByTma) this->copyBoxes(tile); }
  __device__ void loadAhead(const Tile& tile, int step) { if constexpr (kIsAhead) load(tile, step); }
  __device__ void beginStep(const Tile& tile, int step) { if constexpr (!kIsAhead) load(tile, step); }
  __device__ void endStep(const Tile&, int) const {}
  __device__ void endSteps(const Tile&) const {}
  __device__ void endTile(const Tile&) const {}
};

// It holds its values from before their last cast, which is cheaper in pairs, once they are in its own order.
template <class Move> struct Output : Operand<Move> {
  using Base = Lines<Move>;
  typename Move::Value values[Base::kLines][Base::kLength];

  __device__ auto& at(int, int row, int column) { return Base::kCrossing ? values[column][row] : values[row][column]; }

  __device__ void beginTile(const Tile&) const {}
  __device__ void loadAhead(const Tile&, int) const {}
  __device__ void beginStep(const Tile&, int) const {}

  __device__ void endStep(const Tile& tile, int step) const {
    SubTile sub = findSubTile(tile, step);
    if (!Move::kByTma && !sub.exists) return;
    FOR_RANGE(line, 0, Base::kLines) FOR_RANGE(access, 0, Base::kAccesses) {
      int along = access * Move::kVector;
      auto word = Base::Access::packing(values[line] + along).word();
      if constexpr (Move::kByTma) storeShared(this->inShared(tile, sub, line, along), word);
      else storeGlobal((typename Move::Type*)this->tensor.data + this->inGlobal(tile, sub, line, along), word);
    }
  }

  __device__ void endSteps(const Tile&) const {}
  __device__ void endTile(const Tile& tile) const { if constexpr (Move::kByTma) this->copyBoxes(tile); }
};

// The largest of a result goes from thread to warp to block, and then into its cell.
template <class Move> struct Amax : Operand<Move> {
  float sizes[kWidth][kChunk], largest = 0;

  __device__ float& at(int, int row, int column) { return sizes[row][column]; }

  __device__ void beginTile(const Tile&) const {}
  __device__ void loadAhead(const Tile&, int) const {}
  __device__ void beginStep(const Tile&, int) const {}

  __device__ void endStep(const Tile& tile, int step) {
    float found = largest;
    FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk) found = maxOrNan(found, sizes[row][column]);
    if (findSubTile(tile, step).exists) largest = found;
  }

  __device__ void endSteps(const Tile& tile) const {
    int bits = blockMaximum(bitCast<int>(largest), tile.shared + Move::kSharedOffset);
    if (threadIdx.x == kThreads - 1) raiseGlobal(this->tensor.data, bits);
  }

  __device__ void endTile(const Tile&) const {}
};

template <class... Operands>
__device__ __forceinline__ void transposeTile(const Index* sizes, const Program& program, Operands... operands) {
  alignas(1024) extern __shared__ char array[];
  const Tile tile = findTile(sizes, array, blockIdx.x);
  if constexpr (kLoadedBytes > 0) {
    if (isElected()) {
      initBarrier(array + kBarrierOffset, 1);
      arriveExpecting(array + kBarrierOffset, kLoadedBytes);
      (operands.beginTile(tile), ...);
    }
  }
  FOR_RANGE(step, 0, kSteps) (operands.loadAhead(tile, step), ...);
  // With no barrier and no branch here, the assembler may issue a load after most of the arithmetic.
  __syncthreads();
  if constexpr (kLoadedBytes > 0) waitAt(array + kBarrierOffset);
  FOR_RANGE(step, 0, kSteps) {
    if (kLoadedBytes == 0 && !findSubTile(tile, step).exists) continue;
    (operands.beginStep(tile, step), ...);
    FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk) program.apply(operands.at(step, row, column)...);
    (operands.endStep(tile, step), ...);
  }
  (operands.endSteps(tile), ...);
  if constexpr (kStoresByTma) {
    fenceForBoxes();
    __syncthreads();
    if (isElected()) {
      (operands.endTile(tile), ...);
      waitUntilBoxesAreRead();
    }
  }
}
