// The bindings that nvfuser_direct lacks. One translation unit, since nvFuser's headers take
// most of a minute to parse.
#include "ir_access.h"
#include "ir_editing.h"
#include "lowering.h"
#include "profiling.h"

PYBIND11_MODULE(nvfuser_bindings, m) {
  patches::bind_ir_access(m);
  patches::bind_ir_editing(m);
  patches::bind_lowering(m);
  patches::bind_profiling(m);
}
