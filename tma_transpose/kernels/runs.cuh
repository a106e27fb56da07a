// The kernel that planning/run_kernel.py describes. run_source.py defines its constants, loads, stores and program.
// Once the inputs' runs are in shared memory, each output gathers its operands from there, a vector at a time.
#include <run_inputs.cuh>

// `fill` runs while the copies are in flight.
template <class Filler, class... Inputs>
__device__ inline void loadTile(const Tile& tile, const Filler& fill, const Inputs&... inputs) {
  char* barrier = tile.shared + kBarrierOffset;
  if constexpr (kBulk) {
    constexpr int issuers = kMostRuns < kThreads ? kMostRuns : kThreads;
    if (threadIdx.x == 0) initBarrier(barrier, issuers);
    __syncthreads();
    if (threadIdx.x < issuers) {
      (inputs.loadRuns(tile), ...);
      arriveAt(barrier);
    }
  }
  (inputs.loadVectors(tile), ...);
  fill();
  if constexpr ((Inputs::kByVectors || ...)) waitForVectors();
  if constexpr (kFills || (Inputs::kByVectors || ...)) __syncthreads();
  if constexpr (kBulk) waitAt(barrier);
}

template <class T, int kCount> struct Items { T items[kCount]; };

template <class T> __device__ inline T itemAt(unsigned address) {
  return bitCast<T>(*reinterpret_cast<const typename WordOf<sizeof(T)>::Type*>(sharedPointer(address)));
}

// Elements that lie side by side. Off a 16-byte bound it reads one more vector, and shifts them all.
template <class T, int kCount, int kAlignment> __device__ inline auto neighboursAt(unsigned address) {
  constexpr int perWord = kCount * sizeof(T) < 16 ? kCount : 16 / sizeof(T), words = kCount / perWord;
  using Piece = Vector<T, perWord>;
  constexpr bool isShifted = kAlignment < perWord * sizeof(T);
  const char* first = sharedPointer(isShifted ? address & ~15 : address);
  Piece pieces[words + isShifted];
  FOR_RANGE(i, 0, words + isShifted)
    pieces[i] = Piece::of(loadShared<typename Piece::Word>(first + 16 * i));
  if constexpr (isShifted) {
    auto at = [&](int i) -> unsigned& { return pieces[i / 4].registers[i % 4]; };
    FOR_RANGE(i, 0, 4 * words + 2) at(i) = address & 8 ? at(i + 2) : at(i);
    if (kAlignment < 8) FOR_RANGE(i, 0, 4 * words + 1) at(i) = address & 4 ? at(i + 1) : at(i);
    if (kAlignment < 4) FOR_RANGE(i, 0, 4 * words) at(i) = __funnelshift_r(at(i), at(i + 1), address * 8);
  }
  Items<decltype(pieces[0][0]), kCount> found;
  FOR_RANGE(i, 0, kCount) found.items[i] = pieces[i / perWord][i % perWord];
  return found;
}

template <class Store> struct Output {
  using Type = typename Store::Type;
  static constexpr int kVector = 16 / sizeof(Type), kRunRank = Store::kRunRank, kLast = Store::axis(kRunRank - 1);
  static constexpr int kLead = haloOf(kLast) * Store::kRow;  // elements of a loaded run before the stored one
  const Strided& tensor;
  const Tile& tile;
  Index corner = 0;

  // A run of the output.
  struct Row {
    Index start;         // in the tensor
    int indices[kRank];  // in the loaded tile, along the axes that it does not span
    int shift;           // elements from the bound on which its vectors start to its first element
    bool exists;
  };

  __device__ Output(const Strided& tensor, const Tile& tile) : tensor(tensor), tile(tile) {
    FOR_RANGE(axis, 0, kRank) corner += tile.origin[axis] * tensor.strides[axis];
  }

  __device__ Row findRow(unsigned run) const {
    Row row{corner, {}, 0, true};
    unsigned limit = Store::kRuns;
    FOR_RANGE(place, kRunRank, kRank) {
      int axis = Store::axis(place), index = takeDigit(run, limit, extentOf(axis));
      row.exists &= tile.origin[axis] + index < tile.sizes[axis];
      row.indices[axis] = index + haloOf(axis);
      row.start += index * tensor.strides[axis];
    }
    row.shift = (uintptr_t(pointerAt(row, 0)) & (Store::kGranule ? Store::kGranule - 1 : 0)) / sizeof(Type);
    return row;
  }

  __device__ Type* pointerAt(const Row& row, int position) const { return (Type*)tensor.data + (row.start + position); }

  // Where an input has the element at `position` along a row.
  template <class Load> __device__ unsigned addressIn(const Input<Load>& input, const Row& row, int position) const {
    unsigned address = sharedAddress(tile.shared) + input.cornerOffset(), rest = position + kLead;
    FOR_RANGE(place, kRunRank, kRank)
      address += input.sharedOffset(Store::axis(place), row.indices[Store::axis(place)]);
    FOR_RANGE(place, 0, kRunRank - 1) {
      address += input.sharedOffset(Store::axis(place), rest % extentOf(Store::axis(place)));
      rest /= extentOf(Store::axis(place));
    }
    return address + input.sharedOffset(kLast, rest);
  }

  template <class Load> __device__ auto one(const Input<Load>& input, const Row& row, int position) const {
    return Load::kAxes ? itemAt<typename Load::Type>(addressIn(input, row, position)) : input.only;
  }

  // Bit i is set where `index + i` is a multiple of `period`, for 0 < i < kVector.
  __device__ static unsigned multiplesAfter(unsigned index, unsigned period) {
    unsigned comb = 0;
    FOR_RANGE(i, 0, kVector) comb |= unsigned(i % period == 0) << i;
    return comb << min(period - index % period, unsigned(kVector));
  }

  // Dividing for each element would make a gather of bytes slower than DRAM. So it steps along the inner axis, and
  // jumps where a mask says so. Place 0 is for the skews, and the others for the ends of the run's inner axes.
  template <class Load> __device__ auto gather(const Input<Load>& input, const Row& row, int position) const {
    using T = typename Load::Type;
    constexpr int inner = Store::axis(0), alignment = Store::alignment(Load::kPlace);
    unsigned address = addressIn(input, row, position);
    if constexpr (alignment > 0) {
      return neighboursAt<T, kVector, alignment>(address);
    } else {
      unsigned index = position + kLead, period = 1, masks[kRunRank];
      int jumps[kRunRank] = {Store::axis(Store::kSkewPlace) == Load::kSkewAxis ? 16 : 0};
      masks[0] = multiplesAfter(index, kVector);
      FOR_RANGE(place, 1, kRunRank) {
        int axis = Store::axis(place - 1);
        masks[place] = multiplesAfter(index, period *= extentOf(axis));
        jumps[place] = Load::stride(Store::axis(place)) - Load::stride(axis);
        jumps[place] -= input.sharedOffset(axis, extentOf(axis) - 1);
        // Skews count from a row's start, and its end comes in place of the next one.
        if (place == Store::kSkewPlace + 1) masks[0] = multiplesAfter(index % period, kVector) & (masks[place] - 1);
      }
      Items<T, kVector> found;
      FOR_RANGE(i, 0, kVector) {
        FOR_RANGE(place, 0, kRunRank) {
          if (i && i % Store::jumpStep(place) == 0 && jumps[place])
            addIfSet(address, jumps[place], masks[place], 1u << i);
        }
        found.items[i] = Load::kAxes ? itemAt<T>(address + i * Load::stride(inner)) : input.only;
      }
      return found;
    }
  }

  template <class... Gathered> __device__ static uint4 computed(const Program& program, const Gathered&... operands) {
    decltype(Store::compute(program, operands.items[0]...)) values[kVector];
    FOR_RANGE(i, 0, kVector) values[i] = Store::compute(program, operands.items[i]...);
    return Vector<Type, kVector>::packing(values).word();
  }

  template <class... Inputs>
  __device__ __forceinline__ void store(const Program& program, const Inputs&... inputs) const {
    constexpr unsigned count = Store::kRuns * Store::kSlots, group = Store::kGroup;
    // The positions that this block may write. With a halo they start in the tile before.
    int begin = Store::kHalo && tile.origin[kLast] ? -Store::kHalo * Store::kRow : 0;
    int end = min(Index(extentOf(kLast)), tile.sizes[kLast] - tile.origin[kLast]) * Store::kRow;
    FOR_RANGE(step, 0, int((count + kThreads - 1) / kThreads)) {
      unsigned item = step * kThreads + threadIdx.x, rest = item, limit = (step + 1) * kThreads;
      unsigned lane = takeDigit(rest, limit, group);
      unsigned run = takeDigit(rest, limit, Store::kRuns / Store::kSpacing) * Store::kSpacing;
      Row row = findRow(run + takeDigit(rest, limit, Store::kSpacing));
      unsigned slot = rest * group + lane;
      int position = slot * kVector - row.shift;
      bool isBusy = item < count && (Store::kSlots == Store::kVectors || slot < Store::kVectors);
      if (isBusy && row.exists && begin <= position && position + kVector <= end)
        storeGlobal(pointerAt(row, position), computed(program, gather(inputs, row, position)...));
    }
    if constexpr (kVector > 1) storeCutVectors(begin, end, program, inputs...);
  }

  // Those that `begin` and `end` cut. A lane for each element lets a warp write each as one request.
  template <class... Inputs>
  __device__ __forceinline__ void storeCutVectors(int begin, int end, const Program& program,
                                                  const Inputs&... inputs) const {
    constexpr bool isShifted = Store::kShiftStep < kVector;
    bool cutsBegin = isShifted && begin == 0;
    bool cutsEnd = (isShifted || end % kVector) && !(Store::kHalo && end == extentOf(kLast) * Store::kRow);
    if (!(cutsBegin || cutsEnd)) return;
    int cutBits = cutsBegin && cutsEnd;  // of a cut's number, the bits that say which end of its run it is
#pragma unroll 2
    for (unsigned item = threadIdx.x; item < (Store::kRuns * kVector << cutBits); item += kThreads) {
      Row row = findRow((item / kVector) >> cutBits);
      bool isBegin = !cutsEnd || ((item / kVector) & cutBits);
      int cut = (isBegin ? begin : end) + row.shift;
      int start = cut & -kVector, position = start - row.shift + item % kVector;
      bool isOurs = start != cut && 0 <= start && start < Store::kVectors * kVector;
      if (row.exists && isOurs && begin <= position && position < end) {
        auto value = Store::compute(program, one(inputs, row, position)...);
        storeGlobal(pointerAt(row, position), Vector<Type, 1>::packing(&value).word());
      }
    }
  }
};
