// Gap: the wheel's headers include this file, and the wheel omits it.
// The library reads both records, so their layouts must stay those of the pinned wheel.
#pragma once
#include <c10/core/Device.h>
#include <serde/fusion_cache_generated.h>
#include <type.h>

#include <optional>
#include <string>
#include <vector>

namespace nvfuser {
struct CompileParams {
  std::optional<PrimDataType> index_type;
  int64_t maxrregcount = 255;
  bool enable_magic_zero = true;
  bool enable_ptxas_verbose = false;
  std::optional<c10::Device> device;
  std::vector<std::string> include_paths;
  std::optional<int64_t> block_shapes[6];
  bool operator==(const CompileParams&) const;  // named by inline code that is never called
};

class LaunchParams {
  int64_t grid_and_block_[6] = {-1, -1, -1, -1, -1, -1};
  int64_t shared_bytes_ = 0;
  std::vector<std::vector<int64_t>> output_sizes_;
};
}  // namespace nvfuser
