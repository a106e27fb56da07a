// Part of blocks.cuh: one layout's maxima, scales and bytes, on their way through shared memory to the results.
#pragma once
#include <block_values.cuh>

constexpr bool kIsSquare = kBlockLines != 1;  // one scale for the tile, and not one for each line
constexpr bool kWasMeasured = kBlockLength == 0 && !kMeasures;
constexpr int kBlocksAlong = kBlockLength ? kSide / kBlockLength : 1;

// A plane of shared memory has a T for each line. Threads take 8 lines at once, or one each, with no conflict.
template <class T> __device__ inline int inPlane(int plane, int line) {
  constexpr int perVector = 16 / sizeof(T), pitch = sizeof(T) == 2 ? kHalfPlaneBytes : kFloatPlaneBytes;
  int vector = line % kSub / perVector * kSecondVectorOffset + line / kSub * 16;
  return plane * pitch + vector + line % perVector * sizeof(T);
}

struct Group { Index number, start, end; };  // of rows

using Bytes = unsigned[kSub][2];  // a sub-tile in fp8, by lines

// One layout of the results. Its lines are the tile's rows, or its columns if it is crossing.
template <class Layout> struct Side {
  static constexpr bool kCrossing = Layout::kIsCrossing, kIsStaged = kCrossing || !Layout::kIsAligned;
  using Bits = typename WordOf<sizeof(Held)>::Type;
  const Strided &data, &scales, &maxima;

  __device__ static Index firstLine(const Tile& tile) { return tile.origin[kCrossing ? kFree : kSwizzled]; }
  __device__ static Index firstAlong(const Tile& tile) { return tile.origin[kCrossing ? kSwizzled : kFree]; }
  __device__ static int lines(const Tile& tile) { return kCrossing ? tile.columns : tile.rows; }
  __device__ static int length(const Tile& tile) { return kCrossing ? tile.rows : tile.columns; }
  __device__ static int subLine() { return kCrossing ? subColumn() : subRow(); }
  __device__ static int subAlong() { return kCrossing ? subRow() : subColumn(); }
  // Half of the block's threads serve each side, with a line each.
  __device__ static bool hasLine() { return threadIdx.x / kSide == kCrossing; }
  __device__ static int ownLine() { return threadIdx.x % kSide; }
  // Rows past the last group have no scale where scales go by group.
  __device__ static bool isUnscaled(bool isUngrouped) { return (Layout::kSpansRows || kGap > 0) && isUngrouped; }

  __device__ int* maximum(const Tile& tile) const {
    return (int*)maxima.data + matrixAt(maxima, tile) + (kIsSquare ? 0 : firstLine(tile) + ownLine());
  }

  __device__ void shareMaxima(const Tile& tile, const Values& values) const {
    FOR_RANGE(vector, 0, Values::kRegisters / 4) {
      auto word = [&](int i) { return values.largest(kCrossing, vector * 4 + i); };
      char* to = tile.shared + Layout::kMaximaOffset + inPlane<Bits>(subAlong(), subLine() * kSub + vector * 4);
      storeShared(to, uint4{word(0), word(1), word(2), word(3)});
    }
  }

  __device__ int amaxOfOwnLine(const Tile& tile, int block) const {
    const char* planes = tile.shared + Layout::kMaximaOffset;
    unsigned found = 0;
    FOR_RANGE(plane, block * kSubs / kBlocksAlong, (block + 1) * kSubs / kBlocksAlong)
      found = max(found, unsigned(loadShared<Bits>(planes + inPlane<Bits>(plane, ownLine()))));
    return Values::widenedBits(found);
  }

  __device__ void raiseLines(const Tile& tile, bool isUngrouped) const {
    if (hasLine() && ownLine() < lines(tile) && !isUnscaled(isUngrouped))
      raiseGlobal(maximum(tile), amaxOfOwnLine(tile, 0));
  }

  __device__ void scaleLines(const Tile& tile, float floor) const {
    if (!hasLine()) return;
    Stored stored[kBlocksAlong];
    FOR_RANGE(block, 0, kBlocksAlong) {
      bool isInside = ownLine() < lines(tile);
      int amax = !kWasMeasured ? amaxOfOwnLine(tile, block) : isInside ? loadGlobal<int>(maximum(tile)) : 0;
      Scale scale = scaleOf(amax, floor);
      storeShared(tile.shared + Layout::kFactorsOffset + inPlane<float>(block, ownLine()), scale.factor);
      bool exists = isInside && block * kBlockLength < length(tile);
      stored[block] = asStored<Stored>(exists ? scale.stored : kSwizzle ? 0 : 1);
    }
    if constexpr (!kWasMeasured) storeLineScales(tile, stored);
  }

  __device__ static Index firstBlock(const Tile& tile) { return firstAlong(tile) / (kSide / kBlocksAlong); }

  __device__ Stored* scalesOfOwnLine(const Tile& tile) const {
    Index offset = (firstLine(tile) + ownLine()) * scales.strides[kSwizzled] + firstBlock(tile) * scales.strides[kFree];
    if (kSwizzle) {
      offset = firstLine(tile) * scales.strides[kSwizzled] + firstBlock(tile) * kSide;
      offset += ownLine() % 32 * 16 + ownLine() / 32 * 4;
    }
    return (Stored*)scales.data + matrixAt(scales, tile) + offset;
  }

  // The padding of the scales never passes the end of a tile.
  __device__ void storeLineScales(const Tile& tile, const Stored* stored) const {
    FOR_RANGE(access, 0, kBlocksAlong / Layout::kScaleVector) {
      int block = access * Layout::kScaleVector;
      auto word = Vector<Stored, Layout::kScaleVector>::packing(stored + block).word();
      if (firstLine(tile) + ownLine() < scales.sizes[kSwizzled] && firstBlock(tile) + block < scales.sizes[kFree])
        storeGlobal(scalesOfOwnLine(tile) + block, word);
    }
  }

  // A store to part of a sector is slow unless L2 has the sector already.
  __device__ void fetchCutSectors(const Tile& tile) const {
    if (!hasLine() || ownLine() >= lines(tile)) return;
    if constexpr (kBlocksAlong > 1 && !kSwizzle) fetchIntoL2(scalesOfOwnLine(tile));
  }

  // The last tile of a line also writes the padding that follows it.
  __device__ void storeTileScale(const Tile& tile, float scale) const {
    Index block = firstAlong(tile) / kSide + ownLine();
    bool isLast = firstAlong(tile) + kSide >= data.sizes[kFree];
    if (!hasLine() || (ownLine() && !isLast) || block >= scales.sizes[kFree]) return;
    Index offset = matrixAt(scales, tile) + firstLine(tile) / kSide * scales.strides[kSwizzled] + block;
    storeGlobal((float*)scales.data + offset, ownLine() ? 1.f : scale);
  }

  // The whole grid shares them out, since an empty group has no tile.
  template <class Write> __device__ static void forEach(Index count, Write write) {
#pragma unroll 1
    for (long long i = (long long)blockIdx.x * kThreads + threadIdx.x; i < count; i += (long long)gridDim.x * kThreads)
      write(i);
  }

  template <class Write> __device__ void forMaxima(Write write) const {
    Index count = 1;
    FOR_RANGE(axis, 0, kRank) count *= maxima.sizes[axis];
    forEach(count, write);
  }

  __device__ void clearMaxima() const {
    forMaxima([&](Index i) { storeGlobal((int*)maxima.data + i, 0); });
  }

  // Rows past the last group lie before its gap.
  __device__ void clearGaps(const Strided& offsets) const {
    if constexpr (kCrossing) {
      Index groups = offsets.sizes[0], rows = data.sizes[kFree] - kGap * groups;
      forEach(data.sizes[kSwizzled] * groups * kGap, [&](Index i) {
        Index group = i / kGap % groups, line = i / kGap / groups;
        Index end = group == groups - 1 ? rows : min(max(offsetAt(offsets, group), Index(0)), rows);
        storeGlobal(data.data + (line * data.strides[kSwizzled] + end + group * kGap + i % kGap), (unsigned char)0);
      });
    }
  }

  __device__ void storeMeasuredScales(float floor) const {
    forMaxima([&](Index i) {
      storeGlobal((float*)scales.data + i, scaleOf(loadGlobal<int>((int*)maxima.data + i), floor).stored);
    });
  }

  __device__ char* inData(const Tile& tile, int line) const {
    return data.data + (matrixAt(data, tile) + firstAlong(tile) + (firstLine(tile) + line) * data.strides[kSwizzled]);
  }

  __device__ Vector<float, 4> factorsOf(const Tile& tile, int half) const {
    int offset = inPlane<float>(subAlong() / (kSubs / kBlocksAlong), subLine() * kSub + half * 4);
    return Vector<float, 4>::of(loadShared<uint4>(tile.shared + Layout::kFactorsOffset + offset));
  }

  // One quarter of the sub-tile. Both sides take it in turn, so that few widened values are held at once.
  __device__ void cast(const Tile& tile, const Values& values, float tileFactor, int down, int across,
                       Bytes& bytes) const {
    Vector<float, 4> factors;
    if constexpr (!kIsSquare) factors = factorsOf(tile, kCrossing ? across : down);
    FOR_RANGE(i, 0, 4) {
      float scaled[4];
      FOR_RANGE(j, 0, 4) {
        float value = values.at(down * 4 + (kCrossing ? j : i), across * 4 + (kCrossing ? i : j));
        scaled[j] = times(value, kIsSquare ? tileFactor : factors[i]);
      }
      bytes[(kCrossing ? across : down) * 4 + i][kCrossing ? down : across] = Vector<Fp8, 4>::packing(scaled).word();
    }
  }

  __device__ void storeOrStage(const Tile& tile, const Bytes& bytes, bool isUngrouped) const {
    char* to = inData(tile, subLine() * kSub) + subAlong() * kSub;
    int left = subAlong() * kSub < length(tile) ? lines(tile) - subLine() * kSub : 0;
    FOR_RANGE(i, 0, kSub) {
      uint2 word = isUnscaled(isUngrouped) ? uint2{} : uint2{bytes[i][0], bytes[i][1]};
      char* stage = tile.shared + Layout::kStageOffset + (i * kSubs + subLine()) * kStagePitch + subAlong() * kSub;
      if constexpr (kIsStaged) storeShared(stage, word);
      else storeGlobalIf(i < left, to + i * (long long)data.strides[kSwizzled], word);
    }
  }

  // Half a warp stores a line. A thread's lines are 8 apart, so they all start as far before a whole word.
  __device__ void storeStaged(const Tile& tile, const Group& group) const {
    if constexpr (kIsStaged) {
      int first = halfWarp() % 2 * (kSide / 2) + halfWarp() / 2, lane = halfLane();
      Index pitch = Layout::kIsApart ? group.end - group.start : data.strides[kSwizzled];
      char* to = inData(tile, first);
      if constexpr (Layout::kIsApart) {
        Index along = firstAlong(tile) - group.start;
        to = data.data + (group.start * data.sizes[kSwizzled] + (firstLine(tile) + first) * pitch + along);
      }
      int head = Layout::kIsAligned ? 0 : min(int(-uintptr_t(to) % 8), length(tile));
      int along = head + lane * 8, tail = head + (length(tile) - head) / 8 * 8;
      int loose = lane < 8 ? lane : length(tile) - kSubs + lane;  // a byte of the head or of the tail
      bool hasLoose = lane < 8 ? loose < head : loose >= tail;
      int words = along < tail ? lines(tile) - first : 0, bytes = hasLoose ? lines(tile) - first : 0;
      FOR_RANGE(i, 0, kSub) {
        const char* from = tile.shared + Layout::kStageOffset + (halfWarp() * kSub + i) * kStagePitch;
        long long skipped = i * kSub * (long long)pitch;
        uint2 word = loadShared<uint2>(from + lane * 8);
        if constexpr (!Layout::kIsAligned) {
          word = shifted(word, loadShared<uint2>(from + lane * 8 + 8), head);
          storeGlobalIf(i * kSub < bytes, to + loose + skipped, loadShared<unsigned char>(from + max(loose, 0)));
        }
        storeGlobalIf(i * kSub < words, to + along + skipped, word);
      }
    }
  }

  __device__ static uint2 shifted(uint2 low, uint2 high, int bytes) {
    unsigned a = bytes < 4 ? low.x : low.y, b = bytes < 4 ? low.y : high.x, c = bytes < 4 ? high.x : high.y;
    return {__funnelshift_r(a, b, bytes * 8), __funnelshift_r(b, c, bytes * 8)};
  }
};
