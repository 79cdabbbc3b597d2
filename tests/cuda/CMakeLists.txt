# The real CUDA sources, compiled for this CPU over shim/. This needs neither nvcc nor a GPU.
get_target_property(sources plait PLAIT_CUDA_SOURCES)
get_target_property(levels plait PLAIT_LEVELS)
# A GPU faults on a misaligned vector, so this must too.
set_source_files_properties(
  ${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                        "-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
add_library(plait_emulated STATIC ${sources} shim/grid.cpp shim/runtime.cpp
                                  ${PROJECT_SOURCE_DIR}/src/devices/cuda_device.cpp
                                  ${PROJECT_SOURCE_DIR}/src/devices/device.cpp)
foreach(part core objects ${levels})
  target_sources(plait_emulated PRIVATE $<TARGET_OBJECTS:plait_${part}>)
endforeach()
target_include_directories(plait_emulated PUBLIC shim)
plait_configure(plait_emulated)
target_compile_definitions(plait_emulated PRIVATE PLAIT_CUDA_ARCHITECTURES="emulated"
                                                  PLAIT_CUDA_HOPPER=1)
target_compile_options(plait_emulated PRIVATE -O2 -fno-strict-aliasing)
target_link_libraries(plait_emulated PUBLIC Threads::Threads)

plait_test_program(run_checks_emulated ../cpp/run_checks.cpp plait_check plait_emulated)
foreach(architecture 80 90)
  add_test(NAME checks_emulated_sm_${architecture} COMMAND run_checks_emulated cuda)
  set_tests_properties(checks_emulated_sm_${architecture}
                       PROPERTIES ENVIRONMENT SHIM_ARCHITECTURE=${architecture} TIMEOUT 600)
endforeach()

add_test(NAME checks_cuda COMMAND run_checks cuda)
set_tests_properties(checks_cuda PROPERTIES SKIP_RETURN_CODE 77)
