// Asynchronous copies. Each happens only when it is waited for, so a read before the wait sees poison.
#pragma once
#include "block.h"

struct TensorMap { char* data; long strides[5]; int sizes[5], box[5], rank, itemsize, swizzle; };
struct Pending { const TensorMap* map; int origin[5]; const char* from; unsigned shared, bytes, thread; };

static Pending loads[1 << 15], stores[1 << 10];
static int load_count, store_count, arrivals_left;
static long bytes_left;
static bool has_barrier;
static void resetCopies() {
  if (load_count || store_count) faults |= kDeadlock;  // the block ended with a copy in flight
  load_count = store_count = bytes_left = has_barrier = 0;
}

static unsigned toSmem(const void* pointer) { return (const char*)pointer - array; }

// Beyond the tensor, a load gives zeros. A store is clipped, but only to 16 bytes along a row.
static long moveBox(const Pending& copy, bool is_load) {
  const TensorMap& map = *copy.map;
  long count = 1;
  for (int axis = 0; axis < map.rank; ++axis) count *= map.box[axis];
  checkAligned(array + copy.shared, map.swizzle ? 8 * map.swizzle : 128);
  checkAligned(map.data, 16);
  checkShared(copy.shared, count * map.itemsize);
  for (long i = 0; i < count; ++i) {
    long rest = i, at = copy.shared + i * map.itemsize, offset = 0;
    bool inside = true;
    for (int axis = 0; axis < map.rank; rest /= map.box[axis++]) {
      long index = copy.origin[axis] + rest % map.box[axis], unit = axis || is_load ? 1 : 16 / map.itemsize;
      inside &= index / unit * unit < map.sizes[axis];
      offset += index * map.strides[axis] * map.itemsize;
    }
    if (map.swizzle) at ^= at / 128 % (map.swizzle / 16) * 16;
    if (inside) checkGlobal(map.data + offset, map.itemsize);
    if (faults) break;
    if (is_load) inside ? memcpy(array + at, map.data + offset, map.itemsize) : memset(array + at, 0, map.itemsize);
    else if (inside) memcpy(map.data + offset, array + at, map.itemsize);
  }
  return count * map.itemsize;
}

static long land(const Pending& copy) {
  if (copy.map) return moveBox(copy, true);
  checkAligned(copy.from, 16), checkAligned(array + copy.shared, 16);
  checkShared(copy.shared, copy.bytes), checkGlobal(copy.from, copy.bytes, 16);
  if (copy.bytes % 16) faults |= kMisaligned;
  if (!faults) memcpy(array + copy.shared, copy.from, copy.bytes);
  return copy.bytes;
}

namespace mbarrier {
static void init(unsigned at, unsigned count) { checkShared(at, 8), arrivals_left = count, has_barrier = true; }
static void fenceInit() {}
static void arriveExpectTX(unsigned, unsigned bytes) { bytes_left += bytes, --arrivals_left, ++progress; }
static void waitParity(unsigned, unsigned) {
  if (!has_barrier) faults |= kDeadlock;
  for (;; yield()) {
    while (load_count) bytes_left -= land(loads[--load_count]);
    if (!arrivals_left && !bytes_left) break;
  }
  ++progress;
}
}  // namespace mbarrier

static Pending boxAt(const TensorMap* map, const void* origin, int axes, unsigned shared) {
  Pending copy{map, {}, nullptr, shared};
  if (axes != map->rank) faults |= kOutOfBounds;
  memcpy(copy.origin, origin, axes * sizeof(int));
  return copy;
}

static void issueLoad(const TensorMap* map, const void* origin, int axes, unsigned shared) {
  loads[load_count++] = boxAt(map, origin, axes, shared);
}

static void issueStore(const TensorMap* map, const void* origin, int axes, unsigned shared) {
  if (fences_at_sync != launch.threads) faults |= kUnfencedStore;
  stores[store_count++] = boxAt(map, origin, axes, shared);
}

static void finishStores() {
  while (store_count) moveBox(stores[--store_count], false);
}
