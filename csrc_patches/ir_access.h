// Gap: the Python frontend cannot list a fusion's expressions or read most of their properties.
#pragma once
#include <id_model/id_model.h>
#include <ir/all_nodes.h>
#include <pybind11/complex.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <sstream>
#include <unordered_map>

namespace patches {
namespace py = pybind11;
using namespace nvfuser;
constexpr auto kBorrowed = py::return_value_policy::reference;

template <class T>
std::string text(const T& value) {
  std::ostringstream out;
  out << value;
  return out.str();
}

// Most Expr classes export no typeinfo, so dynamic_cast cannot link.
template <class Op>
Op* as_op(Expr* expr, std::string_view name) {
  return expr != nullptr && name == expr->getOpString() ? static_cast<Op*>(expr) : nullptr;
}

// Enums cross as integers, since the frontend's enum classes are local to its module.
template <class Enum>
py::object code_and_label(Enum value) {
  return py::make_tuple(static_cast<int>(value), text(value));
}

inline py::object op_type(Expr* expr) {
  if (auto* op = as_op<UnaryOp>(expr, "UnaryOp")) return code_and_label(op->getUnaryOpType());
  if (auto* op = as_op<BinaryOp>(expr, "BinaryOp")) return code_and_label(op->getBinaryOpType());
  if (auto* op = as_op<TernaryOp>(expr, "TernaryOp")) return code_and_label(op->getTernaryOpType());
  if (auto* op = as_op<ReductionOp>(expr, "ReductionOp")) return code_and_label(op->getReductionOpType());
  if (auto* op = as_op<LoadStoreOp>(expr, "LoadStoreOp")) return code_and_label(op->opType());
  return py::none();
}

inline py::object constant(const Val* value) {
  const PolymorphicValue& known = value->value();
  if (known.is<int64_t>()) return py::int_(known.as<int64_t>());
  if (known.is<bool>()) return py::bool_(known.as<bool>());
  if (known.is<double>()) return py::float_(known.as<double>());
  if (known.is<std::complex<double>>()) return py::cast(known.as<std::complex<double>>());
  return py::none();
}

inline std::string name_of(const Val* value) {
  return (value->vtype() == ValType::TensorView ? "T" : "s") + std::to_string(value->name());
}

inline py::object formula_among(const Val* value, std::unordered_map<const Val*, py::object>& known) {
  if (py::object number = constant(value); !number.is_none()) return number;
  py::list node;
  if (auto [found, is_new] = known.emplace(value, node); !is_new) return found->second;
  Expr* expr = value->definition();
  if (value->value().is<std::vector>()) {
    node.append("ArrayConstruct");
    for (const PolymorphicValue& item : value->value().as<std::vector>()) node.append(item.as<int64_t>());
  } else if (expr == nullptr || value->vtype() == ValType::TensorView) {
    node.append("variable");
    node.append(name_of(value));
  } else {
    py::object type = op_type(expr);
    node.append(type.is_none() ? py::object(py::str(expr->getOpString())) : py::object(type[py::int_(1)]));
    for (Val* operand : expr->inputs()) node.append(formula_among(operand, known));
    if (auto* get = as_op<GetAttr>(expr, "GetAttr")) node.append(get->attr());
    if (std::string name = py::str(node[0]); name == "cast" || name == "div")
      node.append(value->isABool() ? "bool" : value->isIntegralScalar() ? "int" : "float");
  }
  return node;
}

// A host scalar as a number, ["variable", name] or [operation, operands...]. A part that recurs is one list.
// A cast and a division end with the kind of their result.
inline py::object formula(const Val* value) {
  std::unordered_map<const Val*, py::object> known;
  return formula_among(value, known);
}

// The frontend can only compare two axes at a time.
inline std::vector<std::vector<Val*>> mapped_groups(Fusion* fusion, bool permissive) {
  IdModel model(fusion);
  auto mode = permissive ? IdMappingMode::PERMISSIVE : IdMappingMode::BROADCAST;
  std::vector<std::vector<Val*>> groups;
  for (const auto& group : model.maybeBuildGraph(mode).disjointValSets().disjointSets())
    groups.push_back(group->vector());
  return groups;
}

inline void bind_ir_access(py::module_& m) {
  m.def("mapped_groups", &mapped_groups, py::arg("fusion"), py::arg("permissive"), kBorrowed);
  m.def("exprs", [](Fusion* fusion) { return fusion->exprs(); }, kBorrowed);
  m.def("is_dynamic", [](Fusion* fusion) { return fusion->hasDynamicTransform(); });
  m.def("overwritten_input", [](Fusion* fusion, Val* output) {
    const AliasInfo& alias = fusion->getOutputAlias(output);
    return alias.type == AllocationType::ReuseBuffer ? alias.aliased_io : nullptr;
  }, kBorrowed);
  m.def("is_returned", [](Fusion* fusion, Val* output) {
    return fusion->getOutputAlias(output).visibility == OutputVisibility::kVisible;
  });

  m.def("op_name", [](Expr* expr) { return std::string(expr->getOpString()); });
  m.def("op_type", &op_type);
  m.def("op_inputs", [](Expr* expr) { return expr->inputs(); }, kBorrowed);
  m.def("op_outputs", [](Expr* expr) { return expr->outputs(); }, kBorrowed);
  m.def("added_axes", [](BroadcastOp* op) { return op->getBroadcastDimFlags(); });
  m.def("removed_axes", [](SqueezeOp* op) { return op->getSqueezeDimFlags(); });

  m.def("name", &name_of);
  m.def("constant", &constant);
  m.def("formula", &formula);
  m.def("dtype", [](Val* value) { return static_cast<int>(std::get<PrimDataType>(value->dtype().type)); });

  m.def("is_broadcast", [](IterDomain* axis) { return axis->isBroadcast(); });
  m.def("is_symbolic", [](IterDomain* axis) { return axis->isSymbolic(); });
  m.def("is_expanded", [](IterDomain* axis) { return axis->hasExpandedExtent(); });
  m.def("is_bulk", [](IterDomain* axis) { return axis->isBulk(); });
  m.def("expanded_extent", [](IterDomain* axis) { return axis->getMaybeExpandedExtent(); }, kBorrowed);

  m.def("allocation", [](TensorView* tensor) { return tensor->getMaybeAllocationDomain(); }, kBorrowed);
  m.def("contiguity", [](TensorView* tensor) { return tensor->getContiguity(); });
  m.def("is_cpu_scalar", [](TensorView* tensor) { return tensor->isCpuScalar(); });
  m.def("is_shared", [](TensorView* tensor) { return tensor->getMemoryType() == MemoryType::Shared; });
  m.def("has_mesh", [](TensorView* tensor) { return tensor->hasDeviceMesh(); });
}
}  // namespace patches
