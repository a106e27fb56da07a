// The kernel that planning/run_kernel.py describes. run_source.py defines its constants.
using Item = WordOf<16 / kVector>::Type;

struct Strided {
  Item* data;
  Index sizes[kRank], strides[kRank];
};

struct alignas(16) Gathered {
  Item items[kVector];
};

// Contiguous bytes of the input, widened to 16-byte bounds.
struct Run {
  const char* from;
  int to, bytes;
};

__device__ inline int sharedOffset(int axis, unsigned index) {
  constexpr int strides[] = SHARED_STRIDES;
  return index * strides[axis] + (axis == kRank - 1 ? index / kVector * kSkew : 0);
}

// `first` is the index of the first element loaded, which a halo can make negative.
__device__ inline Run findRun(const Strided& in, const Index* first, const Item* corner, unsigned run) {
  constexpr int order[] = INPUT_ORDER, loaded[] = LOADED, strides[] = SHARED_STRIDES;
  constexpr int last = order[kLoadRank - 1];
  constexpr unsigned pieces = (loaded[last] + kLoadRows - 1) / kLoadRows;
  int begin = run % pieces * kLoadRows;
  int end = min(Index(min(begin + kLoadRows, loaded[last])), in.sizes[last] - first[last]);
  if (kHaloAxis == last) begin = max(Index(begin), -first[last]);
  bool exists = begin < end;
  Index offset = begin * (strides[last] / int(sizeof(Item)));
  int to = uintptr_t(corner) % 16 + sharedOffset(last, begin);
  run /= pieces;
  FOR_RANGE(place, kLoadRank, kRank) {
    int axis = order[place], index = place == kRank - 1 ? run : run % loaded[axis];
    run /= loaded[axis];
    exists &= first[axis] + index < in.sizes[axis] && (axis != kHaloAxis || first[axis] + index >= 0);
    offset += index * in.strides[axis];
    to += sharedOffset(axis, index);
  }
  int lead = to % 16;
  int bytes = (lead + (end - begin) * strides[last] + 15) & ~15;
  return {reinterpret_cast<const char*>(corner + offset) - lead, to - lead, exists ? bytes : 0};
}

// Where a run's last 16 bytes would pass the tensor's end, copies them bytewise and takes them off the run.
__device__ inline void clipRun(const Strided& in, Run& run, char* shared) {
  if constexpr (kRaggedEnd) {
    const Item* end = in.data + 1;
    FOR_RANGE(axis, 0, kRank) end += (in.sizes[axis] - 1) * in.strides[axis];
    if (!run.bytes || run.from + run.bytes <= reinterpret_cast<const char*>(end)) return;
    run.bytes -= 16;
#pragma unroll 1
    for (int i = run.bytes; run.from + i < reinterpret_cast<const char*>(end); ++i) shared[run.to + i] = run.from[i];
  }
}

__device__ inline void loadTile(const Strided& in, const Index* first, const Item* corner, char* shared) {
  if constexpr (kBulk) {
    constexpr int issuers = kLoadRuns < kThreads ? kLoadRuns : kThreads;
    char* barrier = shared + kBarrierOffset;
    if (threadIdx.x == 0) initBarrier(barrier, issuers);
    __syncthreads();
    if (threadIdx.x < issuers) {
      for (unsigned index = threadIdx.x; index < kLoadRuns; index += kThreads) {
        Run run = findRun(in, first, corner, index);
        clipRun(in, run, shared);
        if (run.bytes) copyBulk(shared + run.to, run.from, run.bytes, barrier);
      }
      arriveAt(barrier);
    }
    waitAt(barrier);
  } else {
    constexpr unsigned count = kLoadRuns * kLoadVectors;
    FOR_RANGE(step, 0, int((count + kThreads - 1) / kThreads)) {
      unsigned item = step * kThreads + threadIdx.x;
      Run run = findRun(in, first, corner, item / kLoadVectors);
      int at = item % kLoadVectors * 16;
      Run piece{run.from + at, run.to + at, item < count && at < run.bytes ? 16 : 0};
      clipRun(in, piece, shared);
      if (piece.bytes) copyVector(shared + piece.to, piece.from);
    }
    waitForVectors();
    __syncthreads();
  }
}

// Where the element at `position` along a stored run lies in shared memory, both counted from the run's start.
__device__ inline int gatherOffset(int position) {
  constexpr int tile[] = TILE;
  unsigned rest = position + kHalo * kStoreRow;
  int offset = 0;
  FOR_RANGE(place, 1, kStoreRank) {
    offset += sharedOffset(kRank - place, rest % tile[kRank - place]);
    rest /= tile[kRank - place];
  }
  return offset + sharedOffset(kRank - kStoreRank, rest);
}

// Bit i is set where `index + i` is a multiple of `period`, for 0 < i < kVector.
__device__ inline unsigned multiplesAfter(unsigned index, unsigned period) {
  unsigned comb = 0;
  FOR_RANGE(i, 0, kVector) comb |= unsigned(i % period == 0) << i;
  return comb << min(period - index % period, unsigned(kVector));
}

// Dividing for each element would make a gather of bytes slower than DRAM. So it steps along the last axis, and jumps
// where a mask says so. Place 0 is for the skews, and the others for the ends of the run's inner axes.
__device__ inline Gathered gatherVector(unsigned address, int position) {
  constexpr int tile[] = TILE, strides[] = SHARED_STRIDES, steps[] = JUMP_STEPS;
  unsigned index = position + kHalo * kStoreRow, period = 1, masks[kStoreRank];
  int jumps[kStoreRank] = {kSkew};
  masks[0] = multiplesAfter(kStoreRank > 1 ? index % tile[kRank - 1] : index, kVector);
  FOR_RANGE(place, 1, kStoreRank) {
    int axis = kRank - place;
    masks[place] = multiplesAfter(index, period *= tile[axis]);
    jumps[place] = strides[axis - 1] - strides[axis] - sharedOffset(axis, tile[axis] - 1);
    if (place == 1) masks[0] &= masks[1] - 1;  // a row's end comes in place of its next skew
  }
  Gathered vector;
  address += gatherOffset(position);
  FOR_RANGE(i, 0, kVector) {
    FOR_RANGE(place, 0, kStoreRank) {
      if (i && i % steps[place] == 0 && jumps[place]) addIfSet(address, jumps[place], masks[place], 1u << i);
    }
    vector.items[i] = *reinterpret_cast<const Item*>(sharedPointer(address + i * strides[kRank - 1]));
  }
  return vector;
}

// Where a run of the output lies, in global and in shared memory.
struct Row {
  Item* to;
  unsigned from;
  int shift;  // elements from the bound on which its vectors start to its first element
  bool exists;
};

__device__ inline Row findRow(const Strided& out, const Index* origin, Item* corner, unsigned from, unsigned run) {
  constexpr int order[] = INPUT_ORDER, tile[] = TILE;
  bool exists = true;
  Index offset = 0;
  FOR_RANGE(place, 0, kRank) {
    int axis = order[place];
    if (axis >= kRank - kStoreRank) continue;
    int index = run % tile[axis];
    run /= tile[axis];
    exists &= origin[axis] + index < out.sizes[axis];
    offset += index * out.strides[axis];
    from += sharedOffset(axis, index);
  }
  Item* to = corner + offset;
  return {to, from, int((uintptr_t(to) & (kStoreGranule ? kStoreGranule - 1 : 0)) / sizeof(Item)), exists};
}

__device__ inline void storeTile(const Strided& out, const Index* origin, unsigned shared) {
  constexpr int tile[] = TILE;
  constexpr int last = kRank - kStoreRank;
  constexpr unsigned count = kStoreRuns * kStoreVectors;
  Item* corner = out.data;
  FOR_RANGE(axis, 0, kRank) corner += origin[axis] * out.strides[axis];
  // The positions that this block may write. With a halo they start in the tile before.
  int begin = kHalo && origin[last] ? -kHalo * kStoreRow : 0;
  int end = min(Index(tile[last]), out.sizes[last] - origin[last]) * kStoreRow;

  FOR_RANGE(step, 0, int((count + kThreads - 1) / kThreads)) {
    unsigned item = step * kThreads + threadIdx.x;
    Row row = findRow(out, origin, corner, shared, item / kStoreGroup % kStoreRuns);
    int position = (item / (kStoreGroup * kStoreRuns) * kStoreGroup + item % kStoreGroup) * kVector - row.shift;
    if (item < count && row.exists && begin <= position && position + kVector <= end) {
      Gathered vector = gatherVector(row.from, position);
      storeGlobal(row.to + position, reinterpret_cast<const uint4&>(vector));
    }
  }

  // The vectors that `begin` and `end` cut. A lane for each element lets a warp write each as one request.
  constexpr bool isShifted = kShiftStep < kVector;
  bool cutsBegin = isShifted && begin == 0;
  bool cutsEnd = (isShifted || end % kVector) && !(kHalo && end == tile[last] * kStoreRow);
  if (kVector == 1 || !(cutsBegin || cutsEnd)) return;
  int cutBits = cutsBegin && cutsEnd;  // of a cut's number, the bits that say which end of its run it is
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < (kStoreRuns * kVector << cutBits); item += kThreads) {
    Row row = findRow(out, origin, corner, shared, (item / kVector) >> cutBits);
    bool isBegin = !cutsEnd || ((item / kVector) & cutBits);
    int cut = (isBegin ? begin : end) + row.shift;
    int start = cut & -kVector, position = start - row.shift + item % kVector;
    bool isOurs = start != cut && 0 <= start && start < kStoreVectors * kVector;
    if (row.exists && isOurs && begin <= position && position < end) {
      row.to[position] = *reinterpret_cast<const Item*>(sharedPointer(row.from + gatherOffset(position)));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) tma_transpose_runs(const Strided in, const Strided out) {
  alignas(1024) extern __shared__ char array[];
  constexpr int order[] = GRID_ORDER, tile[] = TILE;
  Index origin[kRank] = {}, first[kRank];
  unsigned rest = kFlatGrid ? blockIdx.x : blockIdx.z;
  FOR_RANGE(place, 0, kGridRank) {
    int axis = order[place];
    unsigned index = place ? blockIdx.y : blockIdx.x;
    if (kFlatGrid || place >= 2) {
      unsigned tiles = (in.sizes[axis] + (axis == kHaloAxis ? kHalo : 0) + tile[axis] - 1) / tile[axis];
      index = place == kGridRank - 1 ? rest : rest % tiles;
      rest /= tiles;
    }
    origin[axis] = Index(index) * tile[axis];
  }
  const Item* corner = in.data;
  FOR_RANGE(axis, 0, kRank) {
    first[axis] = origin[axis] - (axis == kHaloAxis ? kHalo : 0);
    corner += first[axis] * in.strides[axis];
  }
  loadTile(in, first, corner, array);
  storeTile(out, origin, sharedAddress(array) + uintptr_t(corner) % 16);
}
