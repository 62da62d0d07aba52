# Builds the native kernels. If this fails, pyproject.toml installs fnpar without them.
cmake_minimum_required(VERSION 3.20)
project(fnpar LANGUAGES CXX)

option(FNPAR_CUDA "Build the CUDA kernel if there is an nvcc that can" ON)
set(FNPAR_CUDA_ARCHITECTURES "80;90" CACHE STRING "GPU generations; the last also ships as PTX")
set(FNPAR_DESTINATION fnpar/kernels/lib CACHE STRING "Where to install, under the prefix")
foreach(setting FNPAR_CUDA FNPAR_CUDA_ARCHITECTURES)
  if(DEFINED ENV{${setting}})
    set(${setting} "$ENV{${setting}}")
  endif()
endforeach()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(xla_headers "${jaxlib}/include")
set(native "${CMAKE_CURRENT_SOURCE_DIR}/fnpar/kernels/native")

add_library(fnpar_cpu MODULE "${native}/cpu_handlers.cc" "${native}/cpu.cc"
                             "${native}/one_bit.cc" "${native}/simd_baseline.cc")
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

# CUDA is a library of its own, so that a machine without a driver never loads it. It is built by a
# plain command, because CMake's CUDA language would let a bad nvcc fail the CPU kernel too.
find_program(FNPAR_NVCC NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
             PATH_SUFFIXES bin)
# A distribution's own toolkit may be too old for these GPUs, as Ubuntu 22.04's is for an H100.
list(GET FNPAR_CUDA_ARCHITECTURES -1 newest)
if(FNPAR_CUDA AND FNPAR_NVCC AND NOT DEFINED ENV{CUDACXX})
  execute_process(COMMAND "${FNPAR_NVCC}" --list-gpu-arch OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCH "^[0-9]+" number "${newest}")
  if(NOT known MATCHES "compute_${number}")
    message(WARNING "${FNPAR_NVCC} cannot compile for sm_${newest}, and is passed over.")
    unset(FNPAR_NVCC CACHE)
  endif()
endif()
# Without a toolkit, the one from NVIDIA's Python packages. It does not know where its libraries are.
if(NOT FNPAR_NVCC)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nvidia; print(*nvidia.__path__, sep=';')"
    OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_program(FNPAR_NVCC NAMES nvcc PATHS ${packages} PATH_SUFFIXES cu13/bin NO_DEFAULT_PATH)
endif()
if(FNPAR_CUDA AND NOT FNPAR_NVCC)
  message(WARNING "There is no nvcc: on a GPU, fnpar will run its portable path.")
endif()
if(FNPAR_CUDA AND FNPAR_NVCC)
  foreach(generation IN LISTS FNPAR_CUDA_ARCHITECTURES)
    list(APPEND codes "-gencode=arch=compute_${generation},code=sm_${generation}")
  endforeach()
  list(APPEND codes "-gencode=arch=compute_${newest},code=compute_${newest}")
  get_filename_component(tools "${FNPAR_NVCC}" DIRECTORY)
  set(cuda_library "${CMAKE_CURRENT_BINARY_DIR}/libfnpar_cuda.so")
  file(GLOB headers CONFIGURE_DEPENDS "${native}/*.h")
  add_custom_command(
    OUTPUT "${cuda_library}"
    COMMAND "${CMAKE_COMMAND}" -E rm -f "${cuda_library}"
    COMMAND "${FNPAR_NVCC}" -std=c++17 -O2 -DNDEBUG -fmad=false ${codes} --threads 2
            -shared -cudart static -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=--exclude-libs=ALL
            "-L${tools}/../lib" -isystem "${xla_headers}"
            "${native}/gpu.cu" "${native}/gpu_handlers.cc" -o "${cuda_library}"
            || "${CMAKE_COMMAND}" -E echo "nvcc failed: on a GPU, fnpar will run its portable path."
    DEPENDS ${headers} "${native}/gpu.cu" "${native}/gpu_handlers.cc"
    COMMENT "Building the CUDA kernel"
    VERBATIM)
  add_custom_target(fnpar_cuda ALL DEPENDS "${cuda_library}")
  install(PROGRAMS "${cuda_library}" DESTINATION "${FNPAR_DESTINATION}" OPTIONAL)
endif()
