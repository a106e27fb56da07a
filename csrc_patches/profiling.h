// Gap: the Python frontend turns the profiler on, but cannot say whether it is.
#pragma once
#include <options.h>

#include "ir_access.h"

namespace patches {
inline void bind_profiling(py::module_& m) {
  m.def("is_profiling", [] { return ProfilerOptionsGuard::getCurOptions().hasAny(); });
}
}  // namespace patches
