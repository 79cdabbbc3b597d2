# The real CUDA sources, compiled for this CPU over shim/. This needs neither nvcc nor a GPU.
get_target_property(sources plait PLAIT_CUDA_SOURCES)
# A GPU faults on a misaligned vector, so this must too.
set_source_files_properties(
  ${sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                        "-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
add_library(plait_emulated STATIC ${sources} shim/grid.cpp shim/runtime.cpp
                                  ${PROJECT_SOURCE_DIR}/src/devices/cuda_device.cpp
                                  ${PROJECT_SOURCE_DIR}/src/devices/device.cpp)
plait_add_all_but(plait_emulated cuda)
target_include_directories(plait_emulated PUBLIC shim)
plait_configure(plait_emulated)
target_compile_definitions(plait_emulated PRIVATE PLAIT_CUDA_ARCHITECTURES="emulated"
                                                  PLAIT_CUDA_HOPPER=1)
target_compile_options(plait_emulated PRIVATE -O2 -fno-strict-aliasing)
target_link_libraries(plait_emulated PUBLIC Threads::Threads)

plait_test_program(run_checks_emulated ../cpp/run_checks.cpp plait_check plait_emulated)
set_target_properties(run_checks_emulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
foreach(architecture 80 90)
  add_test(NAME checks_emulated_sm_${architecture} COMMAND run_checks_emulated cuda)
  set_tests_properties(checks_emulated_sm_${architecture}
                       PROPERTIES ENVIRONMENT SHIM_ARCHITECTURE=${architecture} TIMEOUT 600)
endforeach()

add_test(NAME checks_cuda COMMAND run_checks cuda)
set_tests_properties(checks_cuda PROPERTIES SKIP_RETURN_CODE 77)

plait_test_program(without_cuda "absent.c;${PROJECT_SOURCE_DIR}/src/cuda/absent.cpp" Threads::Threads)
plait_add_all_but(without_cuda cuda)
add_test(NAME without_cuda COMMAND without_cuda)
