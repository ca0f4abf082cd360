// The binding that takes a serving state's unit through one usual row.
#pragma once

#include <pybind11/pybind11.h>

namespace ctfast {

void bind_next_row(pybind11::module_& module);

}  // namespace ctfast
