// Gap: the Python frontend shows a kernel's text, but not its device runtime, parameters, tensor
// maps, launch sizes or shared buffers. All of it is copied out, so no lowered IR outlives the call.
#pragma once
#include <codegen.h>
#include <device_lower/analysis/bank_conflict.h>
#include <kernel_ir.h>

#include "ir_access.h"
#include "undeclared.h"

namespace patches {
using namespace py::literals;

inline py::dict describe_tensor_map(kir::EncodeTensorMapTiled* map) {
  // The address is GetAttr(GetMetaData(tensor), "data").
  Val* tensor = map->globalAddress()->definition()->input(0)->definition()->input(0);
  constexpr int kSwizzleBytes[] = {0, 128, 64, 32};  // in the order of MmaInputSmemSwizzle
  return py::dict("kind"_a = "tensor_map", "name"_a = name_of(tensor), "sizes"_a = formula(map->globalDim()),
                  "strides"_a = formula(map->globalStrides()), "box"_a = formula(map->boxDim()),
                  "swizzle"_a = kSwizzleBytes[static_cast<int>(map->swizzle())]);
}

inline py::dict describe_parameter(Val* value) {
  if (auto* map = as_op<kir::EncodeTensorMapTiled>(value->definition(), "EncodeTensorMapTiled"))
    return describe_tensor_map(map);
  if (value->vtype() != ValType::TensorView || static_cast<TensorView*>(value)->isCpuScalar())
    return py::dict("kind"_a = "scalar", "name"_a = name_of(value));

  auto* tensor = static_cast<TensorView*>(value);
  const auto& logical = tensor->getLogicalDomain();
  py::list order;
  for (IterDomain* axis : tensor->getMaybeAllocationDomain())
    order.append(std::find(logical.begin(), logical.end(), axis) - logical.begin());
  return py::dict("kind"_a = "tensor", "name"_a = name_of(tensor), "order"_a = order);
}

inline CompileParams compile_params(bool wide_indices) {
  CompileParams params;
  params.index_type = wide_indices ? PrimDataType::Int : PrimDataType::Int32;
  params.enable_magic_zero = false;
  return params;
}

struct Lowered : CompiledKernel {
  Lowered(Fusion* fusion, bool wide_indices)
      : CompiledKernel(fusion, compile_params(wide_indices), c10::Device(c10::kCUDA, 0), SchedulerType::None, 0, 0, 0, 0) {}
};

inline py::dict lower(Fusion* fusion, const std::string& name, bool wide_indices) {
  Lowered lowered(fusion, wide_indices);
  kir::Kernel* kernel = lowered.kernel();
  const kir::KernelSummary& summary = kernel->summary();
  FusionGuard guard(kernel);

  py::list parameters, buffers, conditions;
  py::dict extents;
  for (Val* value : kernel->parameters()) parameters.append(describe_parameter(value));
  for (auto [type, extent] : summary.parallel_dimension_map.getMap()) extents[py::str(text(type))] = formula(extent);
  for (const kir::Allocate* buffer : summary.dynamic_smem_allocations) {
    // Attribute 4 is alias(), whose own accessor needs typeinfo that the library hides.
    auto* owner = buffer->attribute(4) ? static_cast<const kir::Allocate*>(buffer->attribute(4)) : buffer;
    buffers.append(py::dict("name"_a = name_of(buffer->buffer()), "offset"_a = formula(owner->address()),
                            "elements"_a = formula(buffer->size()),
                            "itemsize"_a = dataTypeSizeByte(buffer->buffer()->dtype())));
  }
  for (const auto& [condition, message] : summary.validations)
    conditions.append(py::make_tuple(formula(condition), message));

  lowered.id() = name;
  lowered.code() = codegen::generateCudaKernel(kernel, name);
  return py::dict("kernel"_a = lowered.code(), "source"_a = lowered.getStructuredCode(), "parameters"_a = parameters,
                  "extents"_a = extents, "buffers"_a = buffers, "conditions"_a = conditions);
}

// nvFuser's own count of ways, as (read, write) for each expression that it finds in conflict.
inline std::vector<std::pair<int64_t, int64_t>> bank_conflicts(Fusion* fusion) {
  Lowered lowered(fusion, false);
  FusionGuard guard(lowered.kernel());
  std::vector<std::pair<int64_t, int64_t>> ways;
  for (const auto& [expr, found] : getBankConflictInfo(lowered.kernel())) ways.push_back(found);
  return ways;
}

inline void bind_lowering(py::module_& m) {
  m.def("lower", &lower);
  m.def("bank_conflicts", &bank_conflicts);
}
}  // namespace patches
