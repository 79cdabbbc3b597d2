# The CUDA back end. The tests build the same sources again, over an emulator.
set(sources backend.cpp elementwise.cu exchange.cu matmul.cu matmul_hopper.cu mhc.cu mhc_backward.cu
            peers.cu prepare.cpp queue.cpp staging.cu totals.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_target_properties(plait PROPERTIES PLAIT_CUDA_SOURCES "${sources}")

add_library(plait_cuda OBJECT)
plait_configure(plait_cuda)
target_sources(plait PRIVATE $<TARGET_OBJECTS:plait_cuda>)
if(NOT PLAIT_CUDA)
  target_sources(plait_cuda PRIVATE absent.cpp)
  return()
endif()

target_sources(plait_cuda PRIVATE ${sources})
target_compile_options(
  plait_cuda
  PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:
          --fmad=false
          --expt-relaxed-constexpr
          --threads=0
          -Xfatbin=-compress-all
          $<$<BOOL:${PLAIT_WERROR}>:-Werror=all-warnings
          -Xptxas=--warn-on-spills,--warning-as-error>>)

string(FIND "${CMAKE_CUDA_ARCHITECTURES}" 90a hopper)
target_compile_definitions(plait_cuda PRIVATE PLAIT_CUDA_HOPPER=$<NOT:$<EQUAL:${hopper},-1>>)

# The runtime is linked statically, so the library loads where there is no driver or toolkit.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+).*" "sm_\\1")
list(JOIN CMAKE_CUDA_ARCHITECTURES " " names)
foreach(target plait_cuda plait_devices)
  target_compile_definitions(${target} PRIVATE PLAIT_CUDA_ARCHITECTURES="${names}")
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  # The linter reads these sources as the emulator compiles them.
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()
target_sources(plait_devices PRIVATE ${PROJECT_SOURCE_DIR}/src/tools/common/cuda_device.cpp)
target_link_libraries(plait PRIVATE CUDA::cudart_static)
