// Gap: the library exports these, but their headers are not in the wheel.
// Sizes and offsets are those of the pinned wheel.
#pragma once
#include <expr_evaluator.h>
#include <fusion.h>
#include <kernel.h>
#include <scheduler/scheduler_types.h>

namespace nvfuser {

namespace preseg_passes {
struct PreSegmenter {
  static void runPass(Fusion*);
};
}  // namespace preseg_passes

class NVF_API KernelArgumentHolder {
 public:
  void pushTensorProxy(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides, at::ScalarType);
  void push(PolymorphicValue);

 private:
  std::vector<PolymorphicValue> arguments_;
  int8_t device_index_ = 0;
  std::optional<size_t> cache_id_;
};

namespace executor_utils {
ExpressionEvaluator bindInputs(const KernelArgumentHolder&, Fusion*);
}

// Lowers a fusion with no GPU. Unlike a bare GpuLower, it can be freed from outside the library.
class NVF_API CompiledKernel {
 public:
  CompiledKernel(Fusion*, CompileParams, c10::Device, SchedulerType, long, long, long, long);
  ~CompiledKernel();
  kir::Kernel* kernel() const;
  std::string getStructuredCode() const;  // the device runtime, then code(); needs an id()

  std::string& id() { return *reinterpret_cast<std::string*>(storage_ + kIdOffset); }
  std::string& code() { return *(&id() + 1); }

 private:
  static constexpr int kIdOffset = 40;
  alignas(16) char storage_[2048];  // the library builds and destroys its members in here
};

}  // namespace nvfuser
