cmake_minimum_required(VERSION 3.20)
project(ctfast LANGUAGES CXX)

option(CTFAST_WERROR "Treat warnings as errors" OFF)
option(CTFAST_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(CTFAST_EMULATE_AVX512 "Build the 16-lane kernels from AVX2 instructions, for testing" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno)
if(CTFAST_WERROR)
  add_compile_options(-Werror)
endif()
if(CTFAST_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(CTFAST_SANITIZE)
endif()
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: the kernels will run on one thread")
endif()

# NO_EXTRAS: link-time optimisation must not move code between instruction sets.
pybind11_add_module(_native NO_EXTRAS
  csrc/bindings.cpp csrc/bucketing.cpp csrc/buffers.cpp csrc/future_bindings.cpp
  csrc/layout.cpp csrc/next_row.cpp csrc/prefixes.cpp csrc/variants.cpp)

# Add variants from the oldest instruction set to the newest. Where objects share an inline
# function the linker keeps the first copy, so no caller gets instructions newer than its own.
function(add_variant name lanes)
  add_library(${name} OBJECT csrc/cpu/variant.cpp)
  target_compile_definitions(${name} PRIVATE CTFAST_VARIANT=${name} CTFAST_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${ARGN})
  # Rows are a few vectors long: GCC must neither call memset for them nor merge their loops.
  target_compile_options(${name} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns -fno-loop-unroll-and-jam>)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_variant(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE CTFAST_X86)
  add_variant(avx2 8 -mavx2 -mfma)
  if(CTFAST_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE CTFAST_EMULATE_AVX512)
    add_variant(avx512 16 -mavx2 -mfma -Wno-psabi)
  else()
    add_variant(avx512 16 -mavx512f -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION ctfast)
