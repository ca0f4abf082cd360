// The part of the Python module that advances, rolls out and draws futures.
#pragma once

#include <pybind11/pybind11.h>

#include "variants.h"

namespace ctfast {

void bind_futures(pybind11::module_& module, pybind11::class_<Variant>& variant);

}  // namespace ctfast
