# The real CUDA sources, compiled for this CPU over shim/. This needs neither nvcc nor a GPU.
get_target_property(sources plait PLAIT_CUDA_SOURCES)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_library(plait_emulated STATIC ${sources} shim/grid.cpp shim/runtime.cpp shim/streams.cpp
                                  ${PROJECT_SOURCE_DIR}/src/tools/common/cuda_device.cpp
                                  ${PROJECT_SOURCE_DIR}/src/tools/common/device.cpp)
plait_add_all_but(plait_emulated cuda)
target_include_directories(plait_emulated PUBLIC shim)
plait_configure(plait_emulated)
target_compile_definitions(plait_emulated PRIVATE PLAIT_CUDA_ARCHITECTURES="emulated"
                                                  PLAIT_CUDA_HOPPER=1)
target_compile_options(plait_emulated PRIVATE -O2 -fno-strict-aliasing -ftls-model=initial-exec)
# A GPU faults on a misaligned vector, so this must too.
target_compile_options(plait_emulated PRIVATE -fsanitize=alignment
                                              -fsanitize-undefined-trap-on-error)
target_link_libraries(plait_emulated PUBLIC Threads::Threads)

plait_test_program(run_checks_emulated ../cpp/run_checks.cpp plait_check plait_emulated)
set_target_properties(run_checks_emulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
function(plait_emulated_checks name setting)
  add_test(NAME checks_emulated_${name} COMMAND run_checks_emulated cuda ${ARGN})
  set_tests_properties(checks_emulated_${name} PROPERTIES ENVIRONMENT ${setting} TIMEOUT 600 COST 100)
endfunction()
plait_emulated_checks(sm_90 SHIM_ARCHITECTURE=90)
# Before sm_90 the matmul has other kernels, and the projection a shorter ring.
plait_emulated_checks(sm_80_matmul SHIM_ARCHITECTURE=80 matmul)
plait_emulated_checks(sm_80_ring SHIM_ARCHITECTURE=80 same_bits)
plait_emulated_checks(partitioned SHIM_USABLE_SMS=8 same_bits)

add_test(NAME checks_cuda COMMAND run_checks cuda)
set_tests_properties(checks_cuda PROPERTIES SKIP_RETURN_CODE 77)

plait_test_program(ranks_emulated ranks.cpp plait_emulated)
target_compile_definitions(ranks_emulated PRIVATE PLAIT_IS_EMULATED)
add_test(NAME ranks_emulated COMMAND ranks_emulated)
if(PLAIT_CUDA)
  plait_test_program(ranks_cuda ranks.cpp plait::plait CUDA::cudart_static Threads::Threads)
  set_target_properties(ranks_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ranks_cuda COMMAND ranks_cuda)
  set_tests_properties(ranks_cuda PROPERTIES SKIP_RETURN_CODE 77)
endif()

plait_test_program(without_cuda absent.c plait_without_cuda)
add_test(NAME without_cuda COMMAND without_cuda)
