// Gap: the Python frontend cannot copy a fusion exactly, run the passes that fix output layouts,
// set contiguity per axis, undo a tensor's loop transforms, or repeat an operation without type promotion.
#pragma once
#include <dynamic_transform.h>
#include <ops/arith.h>
#include <ops/utils.h>

#include "ir_access.h"
#include "undeclared.h"

namespace patches {

// A tensor as (sizes, strides), or a scalar.
using Argument = std::variant<std::pair<std::vector<int64_t>, std::vector<int64_t>>, bool, int64_t, double,
                              std::complex<double>>;

inline void concretize(Fusion* fusion, const std::vector<Argument>& arguments) {
  FusionGuard guard(fusion);
  KernelArgumentHolder holder;
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::visit([&](const auto& argument) {
      if constexpr (requires { argument.first; })
        holder.pushTensorProxy(argument.first, argument.second, data_type_to_aten(fusion->inputs().at(i)->dtype()));
      else
        holder.push(PolymorphicValue(argument));
    }, arguments[i]);
  }
  ExpressionEvaluator evaluator = executor_utils::bindInputs(holder, fusion);
  DynamicTransformInitialInfo initial = DynamicTransform::getInitialInfo(fusion);
  DynamicTransformConcretizationInfo decisions(&initial, &evaluator);
  DynamicTransform::concretizeFusion(fusion, &decisions);
}

// The op constructors are hidden, so a throwaway op of the same type lends its factory.
inline Expr* prototype(Fusion* fusion, size_t arity, int code) {
  Val* one = fusion->oneVal(DataType::Double);
  if (arity == 1) return unaryOp(static_cast<UnaryOpType>(code), one)->definition();
  if (arity == 2) return binaryOp(static_cast<BinaryOpType>(code), one, one, DataType::Double)->definition();
  switch (static_cast<TernaryOpType>(code)) {
    case TernaryOpType::Clamp: return clamp(one, one, one)->definition();
    case TernaryOpType::Lerp: return lerp(one, one, one)->definition();
    case TernaryOpType::Threshold: return threshold(one, one, one)->definition();
    case TernaryOpType::Where: return where(castOp(DataType::Bool, one), one, one)->definition();
    default: throw py::value_error("not a pointwise operation");
  }
}

inline Val* apply_op(int code, const std::vector<Val*>& inputs, PrimDataType dtype) {
  Fusion* fusion = FusionGuard::getCurFusion();
  Val* widest = inputs.at(0);
  for (size_t i = 1; i < inputs.size(); ++i) widest = binaryOp(BinaryOpType::Add, widest, inputs[i], DataType::Float);
  Val* result = ops::newValLike(widest, dtype);
  Expr* model = prototype(fusion, inputs.size(), code);
  model->newObjectFunc()(fusion, inputs, {result}, model->attributes());
  return result;
}

inline void bind_ir_editing(py::module_& m) {
  m.def("copy_fusion", [](Fusion* fusion) { return std::make_unique<Fusion>(*fusion); });
  m.def("concretize", &concretize);
  m.def("presegment", [](Fusion* fusion) {
    FusionGuard guard(fusion);
    preseg_passes::PreSegmenter::runPass(fusion);
  });
  m.def("apply_op", &apply_op, kBorrowed);
  m.def("remove_output", [](Fusion* fusion, Val* output) { fusion->removeOutput(output); });
  m.def("set_contiguity", [](TensorView* tensor, std::vector<std::optional<bool>> flags) {
    tensor->setContiguity(flags);
  });
  m.def("reset_loops", [](TensorView* tensor) { tensor->setLoopDomain(tensor->getLogicalDomain()); });
}
}  // namespace patches
