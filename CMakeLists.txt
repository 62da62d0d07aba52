# Builds the native kernels. Each library is optional: fnpar runs its portable path without it.
cmake_minimum_required(VERSION 3.20)
project(fnpar LANGUAGES NONE)

set(FNPAR_CUDA AUTO CACHE STRING "Build the CUDA kernel: ON, OFF, or AUTO for if nvcc can")
set(FNPAR_CUDA_ARCHITECTURES "80;90" CACHE STRING "GPU generations; the last also ships as PTX")
set(FNPAR_DESTINATION fnpar/kernels/lib CACHE STRING "Where to install, under the prefix")
if(DEFINED ENV{FNPAR_CUDA})
  set(FNPAR_CUDA "$ENV{FNPAR_CUDA}")
endif()

# `check_language` would be kinder, but it takes $CXX on trust and ignores a broken compiler.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No usable C++ compiler: fnpar will run its slower, portable path.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(xla_headers "${jaxlib}/include")
set(native "${CMAKE_CURRENT_SOURCE_DIR}/fnpar/kernels/native")

add_library(fnpar_cpu MODULE "${native}/cpu_handlers.cc" "${native}/cpu.cc"
                             "${native}/simd_baseline.cc")
target_include_directories(fnpar_cpu SYSTEM PRIVATE "${xla_headers}")
target_compile_features(fnpar_cpu PRIVATE cxx_std_17)
# Contraction or fast math would make the bits depend on the instruction set.
target_compile_options(fnpar_cpu PRIVATE -O2 -ffp-contract=off -fno-fast-math)
set_target_properties(fnpar_cpu PROPERTIES SUFFIX .so CXX_VISIBILITY_PRESET hidden
                                           VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)
target_link_libraries(fnpar_cpu PRIVATE Threads::Threads)

# Only these files may use newer instructions; cpu.cc calls them after asking the processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(fnpar_cpu PRIVATE "${native}/simd_avx2.cc" "${native}/simd_avx512.cc")
  target_compile_definitions(fnpar_cpu PRIVATE FNPAR_X86)
  set_property(SOURCE "${native}/simd_avx2.cc" PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
  set_property(SOURCE "${native}/simd_avx512.cc" PROPERTY COMPILE_OPTIONS
               -mavx512f -mavx512vl -mavx512bw -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(fnpar_cpu PRIVATE "${native}/simd_neon.cc")
  target_compile_definitions(fnpar_cpu PRIVATE FNPAR_NEON)
endif()
install(TARGETS fnpar_cpu DESTINATION "${FNPAR_DESTINATION}")
