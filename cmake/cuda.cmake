# Finds nvcc on the PATH, in CUDACXX or in the usual place, and settles PLAIT_CUDA as ON or OFF.
set(PLAIT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc is found")
find_program(
  PLAIT_NVCC
  NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
  PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
set(usable OFF)
if(PLAIT_CUDA AND PLAIT_NVCC AND NOT CMAKE_CROSSCOMPILING)
  execute_process(COMMAND ${PLAIT_NVCC} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  if(known MATCHES "sm_100")
    set(usable ON)
  else()
    message(STATUS "${PLAIT_NVCC} is older than 12.8, so it is not used")
  endif()
endif()
if(PLAIT_CUDA STREQUAL "AUTO")
  set(PLAIT_CUDA ${usable})
endif()

if(PLAIT_CUDA)
  if(NOT usable)
    message(FATAL_ERROR "PLAIT_CUDA is on, but there is no nvcc of CUDA 12.8 or later")
  endif()
  set(CMAKE_CUDA_COMPILER ${PLAIT_NVCC})
  # 90a has Hopper's own matrix instructions. The last entry's PTX serves later GPUs.
  set(plait_default_gpus "80-real;90a-real;100")
  if(DEFINED ENV{CUDAARCHS})
    set(plait_default_gpus "$ENV{CUDAARCHS}")
  endif()
  set(PLAIT_CUDA_ARCHITECTURES "${plait_default_gpus}" CACHE STRING "GPUs to compile for")
  set(CMAKE_CUDA_ARCHITECTURES ${PLAIT_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  # Only now, as older CMakes would use these in their trial of the compiler.
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # which does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit REQUIRED)
endif()
