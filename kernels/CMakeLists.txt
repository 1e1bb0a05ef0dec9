cmake_minimum_required(VERSION 3.18)
project(arraystore_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(ARRAYSTORE_SANITIZE "Build with AddressSanitizer and UBSan, for `make fuzz`" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS *.cpp)
if(ARRAYSTORE_SANITIZE)
  nanobind_add_module(_arraystore_kernels NOMINSIZE NOSTRIP ${SOURCES})
  set(SANITIZERS -fsanitize=address,undefined)
  target_compile_definitions(_arraystore_kernels PRIVATE ARRAYSTORE_SANITIZE _GLIBCXX_ASSERTIONS)
  target_compile_options(_arraystore_kernels PRIVATE -O1 -g1 ${SANITIZERS})
  target_link_options(_arraystore_kernels PRIVATE ${SANITIZERS})
else()
  nanobind_add_module(_arraystore_kernels NOMINSIZE ${SOURCES})
endif()
target_include_directories(_arraystore_kernels PRIVATE .)
# Pages are bytes that the loops view as numbers, so aliasing rules do not hold.
target_compile_options(_arraystore_kernels PRIVATE -Wall -Wextra -Wno-psabi -fno-strict-aliasing)
target_precompile_headers(_arraystore_kernels PRIVATE <nanobind/nanobind.h> <algorithm> <array> <cmath> <memory> <span> <vector>)
install(TARGETS _arraystore_kernels LIBRARY DESTINATION .)
