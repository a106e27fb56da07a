// Gap: nvFuser asks torch for the GPU's properties while it lowers, which fails with no GPU.
// Loaded only on such machines, this answers for an H100. The generated source is the same for
// every card that has TMA.
#include <cuda_runtime_api.h>

namespace {
cudaDeviceProp h100() {
  cudaDeviceProp card{};
  card.major = 9;
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiProcessor = 2048;
  card.regsPerBlock = 64 * 1024;
  card.regsPerMultiprocessor = 64 * 1024;
  card.sharedMemPerBlock = 48 * 1024;
  card.sharedMemPerBlockOptin = 227 * 1024;
  card.sharedMemPerMultiprocessor = 228 * 1024;
  card.reservedSharedMemPerBlock = 1024;
  return card;
}
cudaDeviceProp properties = h100();
}  // namespace

namespace at::cuda {
cudaDeviceProp* getCurrentDeviceProperties() { return &properties; }
cudaDeviceProp* getDeviceProperties(signed char) { return &properties; }
int warp_size() { return properties.warpSize; }
}  // namespace at::cuda
