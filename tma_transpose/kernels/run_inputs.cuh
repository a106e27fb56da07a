// Part of runs.cuh: a block's tile, and each input's way into shared memory.
#pragma once
#include <origin.cuh>

__device__ constexpr int haloOf(int axis) {
  constexpr int halo[] = HALO;
  return halo[axis];
}

// Takes the lowest digit off a number below `limit`. The compiler would divide a small one in 16 bits, which is slower.
__device__ inline unsigned takeDigit(unsigned& number, unsigned& limit, unsigned base) {
  unsigned whole = number, shift = 32 - __clz(limit * base);
  bool isPlain = !(base & (base - 1)) || limit > 1 << 15;
  number = limit <= base ? 0 : isPlain ? whole / base : whole * (((1u << shift) + base - 1) / base) >> shift;
  limit = (limit + base - 1) / base;
  unsigned digit = whole - number * base;
  __builtin_assume(digit < base);
  return digit;
}

struct Tile {
  Index sizes[kRank], origin[kRank];  // a pointer to the sizes would put their tensor in local memory
  char* shared;

  // The index of the first element loaded, which a halo can make negative.
  __device__ Index first(int axis) const { return origin[axis] - haloOf(axis); }
};

__device__ inline Tile findTile(const Index* sizes) {
  alignas(1024) extern __shared__ char array[];
  Tile tile{{}, {}, (char*)sharedPointer(opaque(sharedAddress(array)))};
  FOR_RANGE(axis, 0, kRank) tile.sizes[axis] = sizes[axis];
  findOrigin<kGridRank>(tile.origin, sizes, blockIdx.x, [](int axis) { return haloOf(axis); });
  return tile;
}

// Contiguous bytes of an input, widened to 16-byte bounds.
struct Run {
  const char* from;
  int to, bytes;
};

template <class Load> struct Input {
  using Type = typename Load::Type;
  static constexpr bool kIsCopied = Load::kAxes > 0 && !Load::kIsFilled;
  static constexpr bool kByVectors = kIsCopied && (!kBulk || Load::kIsRepeated);
  const Strided& tensor;
  const Type* corner;
  Type only;  // of an input with no axes

  __device__ Input(const Strided& tensor, const Tile& tile) : tensor(tensor), corner((const Type*)tensor.data) {
    if constexpr (Load::kIsFilled) {
      unsigned elements = 0;
      FOR_RANGE(place, 0, Load::kShiftingRank) {
        int axis = Load::axis(Load::kShiftingRank - 1 - place);
        elements = elements * tile.sizes[axis] + tile.first(axis);
      }
      corner = reinterpret_cast<const Type*>((Load::kFirstByte + elements * sizeof(Type)) % 16);
    } else {
      FOR_RANGE(place, 0, Load::kAxes) corner += tile.first(Load::axis(place)) * tensor.strides[Load::axis(place)];
    }
    if constexpr (Load::kAxes == 0) only = bitCast<Type>(loadGlobal<typename WordOf<sizeof(Type)>::Type>(corner));
  }

  __device__ static int sharedOffset(int axis, unsigned index) {
    return index * Load::stride(axis) + (axis == Load::kSkewAxis ? index / Load::kSkewPeriod * 16 : 0);
  }

  __device__ int cornerOffset() const { return Load::kSharedOffset + uintptr_t(corner) % 16; }

  __device__ Run findRun(const Tile& tile, unsigned run) const {
    constexpr int last = Load::axis(Load::kRunRank - 1);
    constexpr unsigned pieces = (Load::extent(last) + Load::kRows - 1) / Load::kRows;
    int begin = run % pieces * Load::kRows;
    int end = min(Index(min(begin + Load::kRows, Load::extent(last))), tile.sizes[last] - tile.first(last));
    if (haloOf(last)) begin = max(Index(begin), -tile.first(last));
    bool exists = begin < end;
    Index offset = begin * (Load::stride(last) / int(sizeof(Type)));
    int to = cornerOffset() + sharedOffset(last, begin);
    run /= pieces;
    FOR_RANGE(place, Load::kRunRank, Load::kAxes) {
      int axis = Load::axis(place), index = place == Load::kAxes - 1 ? run : run % Load::extent(axis);
      run /= Load::extent(axis);
      exists &= tile.first(axis) + index < tile.sizes[axis] && (!haloOf(axis) || tile.first(axis) + index >= 0);
      offset += index * tensor.strides[axis];
      to += sharedOffset(axis, index);
    }
    int lead = to % 16;
    int bytes = (lead + (end - begin) * Load::stride(last) + 15) & ~15;
    return {reinterpret_cast<const char*>(corner + offset) - lead, to - lead, exists ? bytes : 0};
  }

  // Where a run's last 16 bytes would pass the tensor's end, copies them bytewise and takes them off the run.
  __device__ void clip(const Tile& tile, Run& run) const {
    if constexpr (Load::kRaggedEnd) {
      const Type* last = (const Type*)tensor.data;
      FOR_RANGE(axis, 0, kRank) last += (tile.sizes[axis] - 1) * tensor.strides[axis];
      const char* end = reinterpret_cast<const char*>(last + 1);
      if (!run.bytes || run.from + run.bytes <= end) return;
      run.bytes -= 16;
#pragma unroll 1
      for (int i = run.bytes; run.from + i < end; ++i) tile.shared[run.to + i] = run.from[i];
    }
  }

  __device__ void loadRuns(const Tile& tile) const {
    if constexpr (kIsCopied && !kByVectors) {
      for (unsigned index = threadIdx.x; index < Load::kRuns; index += kThreads) {
        Run run = findRun(tile, index);
        clip(tile, run);
        if (run.bytes) copyBulk(tile.shared + run.to, run.from, run.bytes, tile.shared + kBarrierOffset);
      }
    }
  }

  __device__ void loadVectors(const Tile& tile) const {
    if constexpr (kByVectors) {
      constexpr unsigned count = Load::kRuns * Load::kVectors;
      FOR_RANGE(step, 0, int((count + kThreads - 1) / kThreads)) {
        unsigned item = step * kThreads + threadIdx.x;
        Run run = findRun(tile, item / Load::kVectors);
        int at = item % Load::kVectors * 16;
        Run piece{run.from + at, run.to + at, item < count && at < run.bytes ? 16 : 0};
        clip(tile, piece);
        if (piece.bytes) copyVector<Load::kIsRepeated>(tile.shared + piece.to, piece.from);
      }
    }
  }
};
